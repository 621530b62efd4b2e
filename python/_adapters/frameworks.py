"""The adapter of each framework that needs one."""

from __future__ import annotations

from pathlib import Path

from .._runtime.frameworks import require
from .adapter import Adapter

_PACKAGE = Path(__file__).resolve().parent.parent


def paddle_flags() -> list[str]:
    """What the compiler needs to read Paddle's headers."""
    paddle = require("paddle")
    headers = Path(str(paddle.__file__)).resolve().parent / "include"
    return [
        "-DPADDLE_NO_PYTHON",
        *(["-DSEQFUSE_PADDLE_2"] if paddle.__version__.startswith("2.") else []),
        *(["-DSEQFUSE_NO_EMPTY_OUTPUTS"] if paddle.__version__.startswith(("2.", "3.0.")) else []),
        *("-isystem", str(headers), "-isystem", str(headers / "third_party")),
    ]


def paddle_library() -> Path:
    return Path(str(require("paddle").__file__)).resolve().parent / "base" / "libpaddle.so"


def paddle_adapter() -> Adapter:
    paddle, sources, library = require("paddle"), _PACKAGE / "_paddle" / "adapter", paddle_library()
    files = [str(sources / "hosts" / "paddle" / name) for name in ("adapter.cc", "memory.cc")]
    arguments = (*paddle_flags(), *files, str(library))
    build = (paddle.version.commit, library.stat().st_size)
    return Adapter("Paddle", paddle.__version__, "2.6.2 to 3.3", sources, arguments, build)


def jax_adapter() -> Adapter:
    jax, sources = require("jax"), _PACKAGE / "jax" / "adapter"
    arguments = ("-isystem", jax.ffi.include_dir(), str(sources / "hosts" / "xla" / "handler.cc"))
    return Adapter("JAX", jax.lib.__version__, "0.10 and 0.11", sources, arguments)
