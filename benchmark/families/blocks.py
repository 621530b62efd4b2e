"""The ops between a block's matrix products, in bfloat16 and at the whole models' sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from seqfuse.torch import functional as F

from .. import unfused
from ..passes import compiled, randn, run_of
from ..row import OURS, Row, Run

TITLE = "Between a block's products"
PACKAGES = ["torch", "triton"]
COMPILED = "torch.compile"

_TOKENS, _WIDTH, _HEADS = (8, 2048), 1024, (16, 64)


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    shapes: Sequence[Sequence[int]]
    token_bytes: tuple[int, int]  # that the forward and the backward pass cannot avoid moving
    options: dict[str, Any]


def _add_norm(width: int, rms: bool) -> Case:
    shapes = [(*_TOKENS, width)] * 2 + [(width,)] * (2 - rms)
    options = {"eps": 1e-5, "rms": rms, **({"bias": None} if rms else {})}
    name = f"{width}, {'RMS' if rms else 'layer'} norm"
    return Case("fused_add_norm", name, shapes, (8 * width, 10 * width), options)


CASES = [
    _add_norm(_WIDTH, rms=False),
    _add_norm(_WIDTH, rms=True),
    _add_norm(5120, rms=True),
    Case("fused_squared_relu", "4096", [(*_TOKENS, 4096)], (4 * 4096, 6 * 4096), {}),
    Case(
        "fused_rwkv7_value",
        "16, 64",
        [(*_TOKENS, *_HEADS)] * 3 + [_HEADS],
        (8 * _WIDTH, 14 * _WIDTH),
        {},
    ),
    Case(
        "fused_mamba3_split",
        "384",
        [(*_TOKENS, 384), (32,), (128,), (128,)],
        (768 + 960, 2 * 768 + 960),
        {"A_floor": 1e-4, "eps": 1e-5},
    ),
]


def _run(name: str, case: Case, direction: str) -> Run:
    op: Callable[..., Any] = getattr(F if name == OURS else unfused, case.op)

    def function(*inputs: Tensor) -> Sequence[Tensor]:
        results = op(*inputs, **case.options)
        return [results] if isinstance(results, Tensor) else list(results)

    inputs = [randn(*shape) for shape in case.shapes]
    return run_of(function if name == OURS else compiled(function), inputs, direction)


def rows() -> Iterator[Row]:
    for (index, direction), case in itertools.product(enumerate(["forward", "backward"]), CASES):
        yield Row(
            f"Between the products, {direction}",
            f"`{case.op}`, {_TOKENS[0]}, {_TOKENS[1]}, {case.name}",
            {name: partial(_run, name, case, direction) for name in (OURS, COMPILED)},
            tolerance=1e-2,
            traffic=_TOKENS[0] * _TOKENS[1] * case.token_bytes[index],
        )
