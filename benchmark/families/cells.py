"""One call of an LSTM or GRU cell against PyTorch's, with as many inputs as hidden units."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from seqfuse.torch import nn

from ..row import OURS, Row, Run

TITLE = "LSTM and GRU cells"
PACKAGES = ["torch"]

SHAPES = [(1, 640), (64, 256), (64, 1024)]  # batch_size, hidden_size
_MODES = {"fp32": (torch.float32, 2e-5), "bf16": (torch.bfloat16, 2e-2)}


def _contender(
    name: str, kind: str, dtype: torch.dtype, shape: tuple[int, int], train: bool
) -> Run:
    torch.backends.cuda.matmul.allow_tf32 = False  # as by default
    library = nn if name == OURS else torch.nn
    cell = getattr(library, kind)(shape[1], shape[1], device="cuda", dtype=dtype)
    x, h, c, seed = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(4))
    inputs = [each.requires_grad_(train) for each in ([x, h, c] if kind == "LSTMCell" else [x, h])]

    def run() -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(train):
            y = cell(x, (h, c))[0] if kind == "LSTMCell" else cell(x, h)
        grads = torch.autograd.grad(y, [*inputs, *cell.parameters()], seed) if train else ()
        return [y.detach(), *grads]

    return run


def rows() -> Iterator[Row]:
    for train, kind, mode, shape in itertools.product(
        [False, True], ["LSTMCell", "GRUCell"], _MODES, SHAPES
    ):
        dtype, tolerance = _MODES[mode]
        yield Row(
            f"Cells, {'training' if train else 'inference'}",
            f"{kind}, {mode}, {shape[0]}, {shape[1]}",
            {key: partial(_contender, key, kind, dtype, shape, train) for key in (OURS, "PyTorch")},
            tolerance,
        )
