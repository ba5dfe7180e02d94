"""What the tests compile is kept in build/tests, for the other workers and for the next run."""

import hashlib
from pathlib import Path

from filelock import FileLock

FOLDER = Path(__file__).parents[2] / "build" / "tests"


def built(key, make):
    """The path of a file that `make(path)` writes. The `repr` of `key` holds all that it depends on."""
    path = FOLDER / hashlib.sha256(repr(key).encode()).hexdigest()
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            make(path.with_suffix(".tmp"))
            path.with_suffix(".tmp").rename(path)
    return path
