"""The command line: the only code that prints or exits."""

import atexit
import contextlib
import gc
import os
import sys


def main() -> None:
    # A rebuild keeps tens of thousands of small objects. The collector would go through them again and
    # again, and once more on the way out.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if not _answers_at_once():
        from buildkit.cli.app import run

        run()


def _answers_at_once() -> bool:
    """Answers `[-C DIR] rebuild|try [TARGET]... [--json]` if there is nothing to do or to warn of.

    That is the commonest call, and this takes less time than importing click does.
    """
    words = sys.argv[1:]
    folder, words = (words[1], words[2:]) if words[:1] == ["-C"] and words[1:] else (".", words)
    targets = tuple(word for word in words[1:] if word != "--json")
    has_options = any(word.startswith("-") for word in targets)
    if words[:1] not in (["rebuild"], ["try"]) or has_options or os.getenv("BUILDKIT_DEBUG"):
        return False
    from buildkit.rebuild.stamp import Stamp, nothing_to_try

    with contextlib.suppress(OSError):
        start = os.getcwd()
        os.chdir(folder)
        try:
            answer = Stamp(None, targets, {}).recall()
        finally:
            os.chdir(start)
        if answer and not answer.warnings:
            text, line = f"build {answer.build} is up to date", answer.json
            if words[0] == "try":
                text, line = nothing_to_try(answer.build), answer.json_of_try
            print(text, file=sys.stderr)
            if "--json" in words:
                print(line)
            return True
    return False
