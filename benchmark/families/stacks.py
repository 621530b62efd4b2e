"""The LSTM and GRU stacks of real models against cuDNN, by the GPU's clock and by the wall's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import seqfuse

from .. import measure
from ..passes import replayed
from ..row import OURS, Figures, Row, Run, speedup_cell
from .rnn import EXCHANGE

TITLE = "LSTM and GRU stacks of real models"
PACKAGES = ["torch", "nvidia-cudnn-cu13"]
CUDNN, GRAPH, EXACT = "cuDNN", "cuDNN, graph", "float64"

_DTYPES = {"TF32": torch.float32, "float16": torch.float16}
_TOLERANCE = 4e-3  # twice a layer's, since the errors of up to five add up
_ROUNDS, _CALLS = 5, 4


@dataclass(frozen=True)
class Stack:
    model: str
    cell: str
    layers: int
    bidirectional: bool
    sizes: tuple[int, int, int, int]  # seq_len, batch_size, input_size, hidden_size
    proj_size: int = 0

    def __str__(self) -> str:
        layers = f"{self.cell}, {self.layers}{' ↔' * self.bidirectional}"
        projection = f", projected to {self.proj_size}" * bool(self.proj_size)
        return f"{self.model}: {layers}; {', '.join(map(str, self.sizes))}{projection}"


STACKS = [
    Stack("Text recognition", "LSTM", 2, True, (80, 256, 512, 256)),
    Stack("Mobile text recognition", "LSTM", 2, True, (80, 256, 288, 48)),
    Stack("Tagger", "GRU", 2, True, (64, 32, 128, 128)),
    Stack("Speech recognition", "LSTM", 5, True, (400, 32, 1024, 1024)),
    Stack("Source separation", "LSTM", 1, True, (250, 1024, 64, 128)),
    Stack("Diarisation", "LSTM", 4, True, (589, 32, 60, 128)),
    Stack("Forecasting", "LSTM", 2, False, (168, 512, 16, 64)),
    Stack("Language model", "LSTM", 3, False, (70, 80, 400, 1150)),
    Stack("Policy", "GRU", 1, False, (32, 4096, 256, 256)),
    Stack("Transducer", "LSTM", 2, False, (200, 32, 640, 2048), proj_size=640),
    Stack("Wide", "LSTM", 1, False, (200, 64, 2048, 2048)),
    Stack("Odd", "GRU", 3, True, (333, 7, 40, 201)),
    Stack("Streaming", "LSTM", 2, False, (4, 1, 640, 640)),
]


def _contender(name: str, stack: Stack, dtype: torch.dtype, training: bool) -> Run:
    """Each starts from PyTorch's own layer, with its default settings."""
    seq_len, batch_size, input_size, hidden_size = stack.sizes
    options = {"proj_size": stack.proj_size} if stack.proj_size else {}
    with torch.device("cuda"):
        layer = getattr(torch.nn, stack.cell)(
            input_size, hidden_size, stack.layers, bidirectional=stack.bidirectional, **options
        )
    output_size = (stack.proj_size or hidden_size) * (1 + stack.bidirectional)
    x, y_grad = (
        torch.randn(seq_len, batch_size, size, device="cuda", dtype=dtype)
        for size in (input_size, output_size)
    )
    layer.to(x).train(training)
    if name == OURS:
        seqfuse.convert(layer)
    if name == EXACT:
        layer, x, y_grad = layer.double(), x.double(), y_grad.double()
    x.requires_grad_(training)

    def run() -> Sequence[Tensor]:
        with torch.set_grad_enabled(training):
            y = layer(x)[0]
        grads = torch.autograd.grad(y, [x, *layer.parameters()], y_grad) if training else ()
        return [y.detach(), *grads]

    return replayed(run) if name == GRAPH else run


def _exact(stack: Stack, dtype: torch.dtype, training: bool) -> Sequence[Tensor]:
    return _contender(EXACT, stack, dtype, training)()


def _wall_clock(stack: Stack, dtype: torch.dtype, training: bool) -> dict[str, str]:
    runs = {name: _contender(name, stack, dtype, training) for name in (OURS, CUDNN)}
    times = measure.wall_times(runs, _ROUNDS, _CALLS)
    cells = {name: f"{each:.0f}" for name, each in times.items()}
    return {**cells, "Speed-up": speedup_cell(times[CUDNN] / times[OURS])}


def row_for(table: str, stack: Stack, dtype: torch.dtype, training: bool) -> Row:
    setting = stack, dtype, training
    in_turn = stack.layers if stack.bidirectional else 1  # layers in one direction could overlap
    return Row(
        table,
        str(stack),
        {name: partial(_contender, name, *setting) for name in (OURS, CUDNN, GRAPH)},
        _TOLERANCE,
        latency=_step_limit(stack) * stack.sizes[0] * (1 + training) * in_turn,
        exact=(partial(_exact, *setting), ()),
    )


def _step_limit(stack: Stack) -> float:
    """A layer of up to 128 units needs no exchange, and so has no such limit."""
    return EXCHANGE if stack.sizes[3] > 128 else 0


def rows() -> Iterator[Row | Figures]:
    for (mode, dtype), training in itertools.product(_DTYPES.items(), [False, True]):
        table = f"Stacks, {mode}, {'training' if training else 'inference'}"
        for stack in STACKS:
            yield row_for(table, stack, dtype, training)
            by_the_wall = partial(_wall_clock, stack, dtype, training)
            yield Figures(f"{table}, by the wall clock", str(stack), by_the_wall)
