"""The precision that float32 products have by default: that of the framework's own."""

from __future__ import annotations

import os

# A framework may have one switch for its RNN layers, and one for matrix products and so for cells.
TF32_SWITCHES = ("rnn", "matmul")

_OVERRIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"  # which cuDNN and cuBLAS obey


def precision_for(allows_tf32: bool) -> str:
    return "tf32" if allows_tf32 and not _OVERRIDDEN else "fp32"
