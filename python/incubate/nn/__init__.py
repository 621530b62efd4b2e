"""Importing this registers the ops with Paddle, and compiles the adapter if it is not cached."""

from . import functional

__all__ = ["functional"]
