"""python -m seqfuse build [paddle | jax] | info"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from . import __version__, _core
from ._adapters.frameworks import jax_adapter, paddle_adapter
from ._runtime.frameworks import require


def _describe_paddle() -> Iterator[tuple[str, str]]:
    paddle = require("paddle")
    from ._paddle import gpu_check

    with_cuda = paddle.is_compiled_with_cuda()
    yield "Paddle", f"{paddle.__version__}, {'GPU' if with_cuda else 'CPU'} build"
    yield "Paddle adapter", str(paddle_adapter().cached() or "not compiled yet")
    if with_cuda:
        problem = gpu_check.gpu_problem()
        yield "Paddle on the GPU", f"warning: {problem}" if problem else "usable"


def _describe_torch() -> Iterator[tuple[str, str]]:
    torch = require("torch")
    yield "PyTorch", f"{torch.__version__}, {'with' if torch.cuda.is_available() else 'no'} GPU"


def _describe_jax() -> Iterator[tuple[str, str]]:
    jax = require("jax")
    yield "JAX", f"{jax.__version__}, on the {jax.default_backend().upper()}"
    yield "JAX adapter", str(jax_adapter().cached() or "not compiled yet")


def _describe() -> Iterator[tuple[str, str]]:
    yield "SeqFuse", f"{__version__} in {Path(__file__).parent}"
    yield "Python", sys.version.split()[0]
    yield "GPU kernels", _core.describe_build() or "none: built without nvcc"
    try:
        for index, device in enumerate(_core.describe_devices()):
            yield f"GPU {index}", device
    except RuntimeError as error:
        yield "GPU", f"none ({error})"
    for name, describe in (
        ("Paddle", _describe_paddle),
        ("PyTorch", _describe_torch),
        ("JAX", _describe_jax),
    ):
        try:
            yield from describe()
        except ImportError as error:
            yield name, f"not usable: {error}"
    yield "Ops", ", ".join(op.name for op in _core.all_ops() if not op.name.endswith("_grad"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m seqfuse", description="SeqFuse's tools.")
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build", help="compile an adapter now, and print its path")
    build.add_argument("framework", nargs="?", choices=["paddle", "jax"], default="paddle")
    commands.add_parser("info", help="print versions, devices and kernels")
    arguments = parser.parse_args()
    if arguments.command == "info":
        for name, value in _describe():
            print(f"{name + ':':19}{value}")
        return
    try:
        print((jax_adapter if arguments.framework == "jax" else paddle_adapter)().path())
    except (ImportError, RuntimeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
