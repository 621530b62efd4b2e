"""Imports the Triton parts of `mamba_ssm`, whose `__init__` needs compiled ones."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any


def load(module: str) -> Any:
    if "mamba_ssm" not in sys.modules:
        if not (spec := importlib.util.find_spec("mamba_ssm")):
            raise ImportError("No module named 'mamba_ssm'")
        sys.modules["mamba_ssm"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"mamba_ssm.{module}")


def kernel(module: str, name: str) -> Any:
    return getattr(load(f"ops.triton.mamba3.{module}"), name)


def step_inputs(inputs: Sequence[Any]) -> list[Any]:
    """A one-token scan's inputs without their length axis, which is last in adt, dt and trap."""
    return [x.squeeze(2 if 3 <= i <= 5 else 1) if x.ndim > 2 else x for i, x in enumerate(inputs)]
