"""SeqFuse for Paddle, laid out like `paddle.incubate`."""

from . import nn

__all__ = ["nn"]
