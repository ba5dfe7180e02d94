"""Compiled programs, kept on disk.

There are no locks. An entry appears by an atomic rename, so processes that race each compile the same
bytes, and a process that dies leaves nothing for the others to wait on.
"""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import tempfile
from pathlib import Path

from .spec import Program
from .toolchain import compile_program, fingerprint

_log = logging.getLogger("trimat_cutlass")

_MAX_BYTES = 2**30
_UNFINISHED = ".tmp"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """Where the entries are: always a subfolder, since the user's folder may hold other things."""
    if root := os.environ.get("TRIMAT_CACHE_DIR"):
        return Path(root).expanduser() / "trimat_kernels"
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(user_cache) / "trimat_cutlass" / "trimat_kernels"


def entry_folder() -> Path:
    return folder() / "entries"


def _files() -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(entry_folder()) for name in names]


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _read(key: str) -> bytes | None:
    path = entry_folder() / key
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as used, where the folder is not read-only
    code, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
    if checksum == _checksum(key, code):
        return code
    _log.warning("trimat_cutlass found a damaged kernel in %s, and compiles it again", folder())
    return None


def _write(key: str, code: bytes) -> None:
    entry_folder().mkdir(parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=entry_folder())
    try:
        with open(descriptor, "wb") as file:
            file.write(code + _checksum(key, code))
            file.flush()
            os.fsync(descriptor)
        os.replace(unfinished, entry_folder() / key)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _drop_least_recently_used() -> None:
    found = {}
    for path in _files():
        with contextlib.suppress(FileNotFoundError):  # another process was quicker
            found[path] = path.stat()
    kept_bytes = 0
    for path in sorted(found, key=lambda path: found[path].st_mtime_ns, reverse=True):
        kept_bytes += found[path].st_size
        if kept_bytes > _MAX_BYTES:
            path.unlink(missing_ok=True)


@functools.cache
def _warn_once_unwritable(path: Path, cause: str | None) -> None:
    _log.warning(
        "trimat_cutlass cannot store kernels in %s (%s), so every process compiles them again. "
        "Set TRIMAT_CACHE_DIR to a folder that it can write to.",
        path,
        cause,
    )


def cubin(program: Program, arch: str) -> bytes:
    """The program's machine code. A cache that fails costs a compile, never the call."""
    key = fingerprint(program, arch)
    code = _read(key)
    if code is None:
        code = compile_program(program, arch).code
        try:
            _write(key, code)
            _drop_least_recently_used()
        except OSError as error:
            _warn_once_unwritable(folder(), error.strerror)
    return code


def stored(program: Program, arch: str) -> bytes | None:
    return _read(fingerprint(program, arch))


def holds(program: Program, arch: str) -> bool:
    return stored(program, arch) is not None


def count() -> int:
    return sum(path.suffix != _UNFINISHED for path in _files())


def clear() -> int:
    """Removes every entry, and says how many there were."""
    entries = count()
    for path in _files():
        path.unlink(missing_ok=True)
    return entries


def check_writable() -> None:
    """Raises OSError unless an entry could be stored now."""
    folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder(), buffering=0) as probe:
        probe.write(bytes(4096))


def share() -> None:
    """Lets whoever can read the folder read its entries, which start out private to their writer.

    An image is often built by one user and run by another.
    """
    readers = folder().stat().st_mode & 0o055
    for path in folder().rglob("*"):
        try:
            mode = path.stat().st_mode
            path.chmod(mode | readers & (0o055 if stat.S_ISDIR(mode) else 0o044))
        except OSError:
            continue  # a temporary file that has gone, or an entry that is not ours to change
