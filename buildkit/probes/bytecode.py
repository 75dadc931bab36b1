"""Byte-compiles source files into a folder, and reports their syntax errors."""

import json
import py_compile
import sys
import warnings

if __name__ == "__main__":
    errors = []
    warnings.simplefilter("ignore")
    for job in json.load(sys.stdin):
        try:
            # Checked against the source's hash, as two versions of a file can share size and mtime.
            mode = py_compile.PycInvalidationMode.CHECKED_HASH
            py_compile.compile(job["source"], job["output"], job["installed"], True, 0, mode)
        except py_compile.PyCompileError as error:
            cause = error.exc_value
            line = getattr(cause, "lineno", None) or 1
            message = f"{error.exc_type_name}: {getattr(cause, 'msg', cause)}"
            errors.append({"path": job["path"], "line": line, "message": message})
    print("\nbuildkit-answer", json.dumps(errors))
