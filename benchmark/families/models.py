"""Whole language models, with SeqFuse's ops and with the best peer's."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import measure, models
from ..passes import replayed
from ..row import Figures, Run, speedup_cell

TITLE = "Whole models"
PACKAGES = ["torch", "triton", "nvidia-cudnn-cu13", "fla-core", "mamba-ssm"]

Maker = Callable[[bool, int], torch.nn.Module]

# Each has its peer, and the batch size and length of a training step.
MODELS: dict[str, tuple[Maker, str, tuple[int, int]]] = {
    "LSTM, 3 x 1,150, TF32": (models.lstm, "cuDNN", (32, 256)),
    "RWKV-7 0.4B": (models.rwkv7_model, "flash-linear-attention", (8, 2048)),
    "Mamba-3 0.4B": (models.mamba3_model, "mamba_ssm", (8, 2048)),
    "Qwen3 0.6B": (models.qwen3, "torch.compile", (8, 2048)),
}
DECODING = {"Decoding 64 sequences": (64, 1), "Decoding one sequence": (1, 1)}


def run_of(build: Callable[[], Any], shape: tuple[int, int]) -> Run:
    """A training step, or with a length of 1 a step of decoding."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, tokens = build(), torch.randint(10000, shape)

    def train() -> Sequence[Tensor]:
        loss = model.loss(tokens)
        torch.autograd.grad(loss, list(model.parameters()))
        return [loss.detach()]

    if shape[1] > 1:
        return train
    step = torch.no_grad()(model.eval())
    _, states = step(tokens)
    return lambda: step(tokens, states)[:1]


@contextlib.contextmanager
def _tf32() -> Iterator[None]:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@_tf32()
def rate_and_peak(
    build: Callable[[], Any], shape: tuple[int, int], graph: bool
) -> tuple[float, float]:
    """Tokens per second, and GiB with the weights."""
    torch.compiler.reset()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # or only the first contender would pay for them
    before = torch.cuda.memory_allocated()
    run = run_of(build, shape)
    run()
    peak = torch.cuda.memory_allocated() - before + measure.peak_bytes(run)
    microseconds = measure.median_times({"run": replayed(run) if graph else run}, rounds=1)["run"]
    return shape[0] * shape[1] / microseconds * 1e6, peak / 2**30


def cells(make: Maker, peer: str, shape: tuple[int, int], graph: bool) -> dict[str, str]:
    try:
        ours, theirs = (
            rate_and_peak(partial(make, is_ours, shape[1]), shape, graph)
            for is_ours in (True, False)
        )
    except ImportError:
        return {"Peer": f"{peer} is missing"}
    return {
        "Peer": peer,
        "Tokens/s, ours": f"{ours[0]:,.0f}",
        "Tokens/s, peer": f"{theirs[0]:,.0f}",
        "Speed-up": speedup_cell(ours[0] / theirs[0]),
        "Peak GiB, ours / peer": f"{ours[1]:.1f} / {theirs[1]:.1f}",
    }


def rows() -> Iterator[Figures]:
    for name, (make, peer, shape) in MODELS.items():
        yield Figures("Training", name, partial(cells, make, peer, shape, graph=False))
    for table, shape in DECODING.items():
        for name, (make, peer, _) in MODELS.items():
            yield Figures(table, name, partial(cells, make, peer, shape, graph=True))
