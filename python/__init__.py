"""Fused CUDA ops for sequence models. Importing this package imports no framework.

The ops are in `seqfuse.incubate.nn.functional` for Paddle and `seqfuse.torch.functional` for
PyTorch.
"""

from ._version import __version__

__all__ = ["__version__", "install"]


def install() -> None:
    """Put SeqFuse's functions into `paddle.incubate.nn.functional`, for existing programs.

    Call it before those programs import names from there. It also registers the ops with Paddle,
    which loading a saved static program needs. Calling it again changes nothing.
    """
    from ._paddle.install import install_functions

    install_functions()
