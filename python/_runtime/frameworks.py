"""Imports a framework, or says how to install it."""

from __future__ import annotations

import importlib
from types import ModuleType

_PADDLE = "`pip install paddlepaddle` (CPU) or `pip install paddlepaddle-gpu`"
_ADVICE = {
    "jax": "seqfuse.jax needs JAX. Install it with `pip install jax`",
    "keras": "seqfuse.keras needs Keras 3. Install it with `pip install keras`",
    "paddle": f"SeqFuse's Paddle ops need PaddlePaddle. Install it with {_PADDLE}",
    "setuptools": "PaddlePaddle needs setuptools. Install it with `pip install setuptools`",
    "torch": "seqfuse.torch needs PyTorch. Install it with `pip install torch`",
}


def require(framework: str) -> ModuleType:
    try:
        return importlib.import_module(framework)
    except ModuleNotFoundError as error:
        if error.name not in _ADVICE:
            raise
        raise ModuleNotFoundError(_ADVICE[error.name], name=error.name) from None
