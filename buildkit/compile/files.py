"""Reading, hashing, naming and atomically writing files."""

import contextlib
import functools
import json
import os

import xxhash


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def write(path: str, content: bytes, *, executable: bool = False) -> None:
    partial = f"{path}.{os.urandom(6).hex()}.partial"
    try:
        mode = 0o777 if executable else 0o666
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        os.replace(partial, path)
    except BaseException:
        remove(partial)
        raise


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_file(path: str) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def key(*parts: object) -> str:
    return digest(json.dumps(parts).encode())


def signature(path: str) -> list[int]:
    """Differs after any change to the file, even one that keeps its size and mtime."""
    status = os.stat(path)
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


@functools.cache
def normal_folder(folder: str) -> str:
    """An absolute folder without `..`. Links are kept, unless a `..` climbs out of one."""
    plain = os.path.normpath(folder)
    if ".." in folder and os.path.realpath(plain) != os.path.realpath(folder):
        return os.path.realpath(folder)
    return plain


def absolute(path: str, cwd: str) -> str:
    folder, _, name = (path if path.startswith("/") else f"{cwd}/{path}").rpartition("/")
    return f"{normal_folder(folder or '/').rstrip('/')}/{name}"
