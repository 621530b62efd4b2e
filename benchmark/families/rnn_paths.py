"""What each of the LSTM's paths is for: the persistent kernels, the stepwise path, and packing."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from seqfuse.torch import nn

from ..measure import median_times
from ..passes import randn
from ..row import Figures, Row, Run
from . import rnn, stacks

TITLE = "The paths of LSTM and GRU"
PACKAGES = rnn.PACKAGES

_Shape = tuple[int, int, int]  # seq_len, batch_size, hidden_size

# A row for each kernel.
KERNELS: dict[str, _Shape] = {
    "narrow": (512, 64, 64),
    "cluster": (512, 16, 256),
    "grid": (512, 4, 201),
    "slim": (512, 16, 1024),
    "bulk": (256, 512, 512),
}
STEPWISE = [
    stacks.Stack("Large", "LSTM", 1, False, (50, 32, 1024, 3072)),
    stacks.Stack("Large", "LSTM", 2, False, (20, 128, 1024, 4096), proj_size=1024),
]
LENGTHS = [1000, *[20 + 3 * index for index in range(63)]]


def _training(layer: torch.nn.Module, x: Tensor | PackedSequence, *arguments: object) -> Run:
    data = (x if isinstance(x, Tensor) else x.data).requires_grad_()

    def run() -> Sequence[Tensor]:
        y = layer(x, *arguments)[0]
        y = y if isinstance(y, Tensor) else y.data
        return torch.autograd.grad(y, [data, *layer.parameters()], y.detach())

    return run


def _each_kernel(shape: _Shape) -> dict[str, str]:
    """A kernel that does not fit has no time."""
    layer = nn.LSTM(16, shape[2], device="cuda", dtype=torch.bfloat16)
    run, cells = _training(layer, randn(*shape[:2], 16)), {}
    for name in KERNELS:
        with mock.patch.dict(os.environ, SEQFUSE_TEST_PATH=name):
            try:
                cells[name] = f"{median_times({name: run})[name]:.0f}"
            except ValueError:
                cells[name] = ""
    return cells


def _unequal_lengths(hidden: int) -> dict[str, str]:
    layer = nn.LSTM(hidden, hidden, 2, bidirectional=True, device="cuda", dtype=torch.bfloat16)
    x, lengths = randn(max(LENGTHS), len(LENGTHS), hidden), torch.tensor(LENGTHS)
    times = median_times(
        {
            "`PackedSequence`": _training(layer, pack_padded_sequence(x, lengths, False, False)),
            "Lengths on the CPU": _training(layer, x, None, lengths),
            "Lengths on the GPU": _training(layer, x, None, lengths.cuda()),
        }
    )
    return {name: f"{each:.0f}" for name, each in times.items()}


def rows() -> Iterator[Row | Figures]:
    for shape in KERNELS.values():
        name = ", ".join(map(str, shape))
        yield Figures("Each persistent kernel, training", name, partial(_each_kernel, shape))
    for training, stack in itertools.product([False, True], STEPWISE):
        table = f"The stepwise path, float16, {'training' if training else 'inference'}"
        yield stacks.row_for(table, stack, torch.float16, training)
    for hidden in (128, 512, 1024):
        yield Figures("Unequal lengths, training", str(hidden), partial(_unequal_lengths, hidden))
