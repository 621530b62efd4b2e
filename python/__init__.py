"""Fused CUDA ops for sequence models. Importing this package imports no framework.

`convert(model)` puts them into a Paddle or PyTorch model.

The ops are in `seqfuse.incubate.nn.functional` for Paddle, and in `seqfuse.torch.functional`,
`seqfuse.jax` and `seqfuse.keras`.
"""

from . import _core
from ._fallback import force_fallback
from ._layers.conversion import convert, revert
from ._runtime.invariance import batch_invariant
from ._runtime.libraries import library_folders as _library_folders
from ._runtime.rnn_path import rnn_path
from ._version import __version__

__all__ = [
    "__version__",
    "batch_invariant",
    "convert",
    "force_fallback",
    "install",
    "last_scan_path",
    "paddle_gpu_problem",
    "revert",
    "rnn_path",
]

_core.set_library_folders(_library_folders())


def install() -> None:
    """Put SeqFuse's functions into `paddle.incubate.nn.functional`, for existing programs.

    Call it before those programs import names from there. It also registers the ops with Paddle,
    which loading a saved static program needs. Calling it again changes nothing.
    """
    from ._paddle.install import install_functions

    install_functions()


def last_scan_path() -> str | None:
    """The kernel that the latest scan or step took on a GPU: "chunked", "step" or "recurrent".

    A backward pass counts as a call of its own. It is None before the first one.
    """
    return _core.last_scan_path()


def paddle_gpu_problem() -> str | None:
    """Why a Paddle program cannot run SeqFuse on the GPU here, or None if it can."""
    from ._paddle.gpu_check import gpu_problem

    return gpu_problem() or (None if _core.describe_build() else "SeqFuse was built without nvcc")
