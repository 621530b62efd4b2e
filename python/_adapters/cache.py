"""A cache of built files that many processes share.

A file is built under a temporary name while its lock is held, and renamed when it is whole. The
system drops the lock of a process that dies, so the next one takes over.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path


def _folders() -> Iterator[Path]:
    """Where the cache may be, best first."""
    if chosen := os.environ.get("SEQFUSE_CACHE_DIR"):
        yield Path(chosen).expanduser().absolute()
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if home.is_absolute():
        yield home / "seqfuse"
    # Code is loaded from here, so no other user may be able to write to it.
    with contextlib.suppress(OSError):
        fallback = Path(tempfile.gettempdir()) / f"seqfuse-{os.getuid()}"
        fallback.mkdir(mode=0o700, exist_ok=True)
        status = fallback.lstat()
        private = status.st_uid == os.getuid() and not status.st_mode & 0o022
        if private and stat.S_ISDIR(status.st_mode):
            yield fallback


def find(name: str) -> Path | None:
    return next((folder / name for folder in _folders() if os.path.isfile(folder / name)), None)


def find_or_build(name: str, build: Callable[[Path], None]) -> Path:
    """The cached file. If there is none, `build(path)` must write it."""
    if found := find(name):
        return found
    refusals = []
    for folder in _folders():
        with contextlib.ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(folder / f"{name}.lock", "a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
                if (folder / name).is_file():
                    return folder / name
                for abandoned in folder.glob(f"{name}.building-*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                scratch = tempfile.TemporaryDirectory(prefix=f"{name}.building-", dir=folder)
                partial = Path(stack.enter_context(scratch)) / name
            except OSError as error:
                refusals.append(f"{folder} ({error.strerror})")
                continue
            build(partial)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            return partial.replace(folder / name)
    raise RuntimeError(
        f"SeqFuse cannot write its cache to {' or '.join(refusals) or 'any folder'}. "
        "Set SEQFUSE_CACHE_DIR to a writable folder"
    )
