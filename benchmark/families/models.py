"""Whole language models, with SeqFuse's ops and with the best peer's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import measure, models
from ..passes import replayed
from ..row import Figures, Run, speedup_cell

TITLE = "Whole models"
PACKAGES = ["torch", "triton", "nvidia-cudnn-cu13", "fla-core", "mamba-ssm"]

_Maker = Callable[[bool, int], torch.nn.Module]

# Each has its peer, and the batch size and length of a training step.
MODELS: dict[str, tuple[_Maker, str, tuple[int, int]]] = {
    "LSTM, 3 x 1,150, TF32": (models.lstm, "cuDNN", (32, 256)),
    "RWKV-7 0.4B": (models.rwkv7_model, "flash-linear-attention", (8, 2048)),
    "Mamba-3 0.4B": (models.mamba3_model, "mamba_ssm", (8, 2048)),
    "Qwen3 0.6B": (models.qwen3, "torch.compile", (8, 2048)),
}
DECODING = {"Decoding 64 sequences": (64, 1), "Decoding one sequence": (1, 1)}


def _run_of(make: _Maker, ours: bool, shape: tuple[int, int]) -> Run:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, tokens = make(ours, shape[1]), torch.randint(10000, shape)

    def train() -> Sequence[Tensor]:
        loss = torch.nn.functional.cross_entropy(model(tokens)[0].flatten(0, 1), tokens.flatten())
        torch.autograd.grad(loss, list(model.parameters()))
        return [loss.detach()]

    if shape[1] > 1:
        return train
    step = torch.no_grad()(model)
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
def cells(make: _Maker, peer: str, shape: tuple[int, int], graph: bool) -> dict[str, str]:
    rates, peaks = [], []
    for ours in (True, False):
        torch.compiler.reset()
        torch._C._cuda_clearCublasWorkspaces()  # or only the first contender would pay for them
        before = torch.cuda.memory_allocated()
        try:
            run = _run_of(make, ours, shape)
        except ImportError:
            return {"Peer": f"{peer} is missing"}
        run()
        peaks.append(torch.cuda.memory_allocated() - before + measure.peak_bytes(run))
        if graph:
            run = replayed(run)
        microseconds = measure.median_times({"run": run}, rounds=1)["run"]
        rates.append(shape[0] * shape[1] / microseconds * 1e6)
        del run
    return {
        "Peer": peer,
        "Tokens/s, ours": f"{rates[0]:,.0f}",
        "Tokens/s, peer": f"{rates[1]:,.0f}",
        "Speed-up": speedup_cell(rates[0] / rates[1]),
        "Peak GiB, ours / peer": " / ".join(f"{peak / 2**30:.1f}" for peak in peaks),
    }


def rows() -> Iterator[Figures]:
    for name, (make, peer, shape) in MODELS.items():
        yield Figures("Training", name, partial(cells, make, peer, shape, graph=False))
    for table, shape in DECODING.items():
        for name, (make, peer, _) in MODELS.items():
            yield Figures(table, name, partial(cells, make, peer, shape, graph=True))
