"""Compiles the adapter against the installed Paddle: a custom op works with one build only."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import paddle

from .._version import __version__
from . import cache

_PACKAGE = Path(__file__).resolve().parent.parent
_SOURCES = _PACKAGE / "_paddle" / "adapter"
_PADDLE = Path(paddle.__file__).resolve().parent
PADDLE_LIBRARY = _PADDLE / "base" / "libpaddle.so"


def compile_arguments() -> list[str]:
    """What the compiler needs to read the adapter's source."""
    return [
        "-std=c++17",
        "-DPADDLE_NO_PYTHON",
        *(["-DSEQFUSE_PADDLE_2"] if paddle.__version__.startswith("2.") else []),
        f"-I{_SOURCES}",
        *("-isystem", str(_PADDLE / "include")),
        *("-isystem", str(_PADDLE / "include" / "third_party")),
        str(_SOURCES / "hosts" / "paddle" / "adapter.cc"),
    ]


def _arguments() -> list[str]:
    return [
        *compile_arguments(),
        *("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-s"),
        *(f"-L{_PACKAGE}", "-lseqfuse", "-Xlinker", f"-rpath={_PACKAGE}"),
        str(PADDLE_LIBRARY),
    ]


def _file_name() -> str:
    """It differs for each build of Paddle and of SeqFuse."""
    facts = [__version__, paddle.__version__, paddle.version.commit, *_arguments()]
    digest = hashlib.sha256(repr([*facts, PADDLE_LIBRARY.stat().st_size]).encode())
    for path in sorted(_SOURCES.rglob("*")):
        if path.is_file():
            digest.update(path.read_bytes())
    return f"seqfuse_paddle_{paddle.__version__}_{digest.hexdigest()[:16]}.so"


def _compile(output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    if not compiler or not shutil.which(compiler[0]):
        raise RuntimeError(
            f"SeqFuse compiles its Paddle adapter once, and cannot find {shlex.join(compiler)}. "
            "Install g++ (`apt install g++` or `dnf install gcc-c++`), or name a C++17 compiler "
            "in CXX"
        )
    notice = f"SeqFuse: compiling the adapter for Paddle {paddle.__version__} (first use only)"
    print(notice, file=sys.stderr, flush=True)
    command = [*compiler, *_arguments(), "-o", str(output)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise RuntimeError(
            f"SeqFuse could not compile its adapter for Paddle {paddle.__version__}; it supports "
            f"2.6.2 and 3.3.\n{shlex.join(command)}\n{result.stderr[-4000:]}"
        )


def cached_adapter() -> Path | None:
    return cache.find(_file_name())


def adapter() -> Path:
    """The compiled adapter's path."""
    return cache.find_or_build(_file_name(), _compile)
