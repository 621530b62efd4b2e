"""SeqFuse for PyTorch. Importing this registers the ops as `torch.ops.seqfuse`."""

from .._runtime.frameworks import require

require("torch")

from . import _flops, functional, nn  # noqa: E402, F401

__all__ = ["functional", "nn"]
