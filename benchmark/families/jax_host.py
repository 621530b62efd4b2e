"""The large rows through JAX, against the same kernels through PyTorch."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from seqfuse.torch import functional

from ..passes import grad_outputs_for, run_of
from ..row import Figures
from . import mamba3, rope, rwkv7

TITLE = "JAX"
PACKAGES = ["torch", "jax"]

_SECONDS_PER_ROUND = 0.03  # so that the wait at its end does not count
_Op = Callable[..., Sequence[Any]]  # takes a host's functions and the tensors


def _microseconds(run: Callable[[], object], wait: Callable[[Any], object]) -> float:
    rounds, calls = [], 10
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(calls):
            last = run()
        wait(last)
        rounds.append((time.perf_counter() - start) / calls)
        calls = max(int(_SECONDS_PER_ROUND / rounds[-1]), 5)
    return 1e6 * statistics.median(rounds[1:])


def _cells(
    op: _Op, make_inputs: Callable[[], list[torch.Tensor]], direction: str
) -> dict[str, str]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        import jax

        import seqfuse.jax
    except ImportError:
        return {"JAX": "missing"}
    if jax.default_backend() != "gpu":
        return {"JAX": "finds no GPU"}

    torch.cuda.empty_cache()
    inputs = make_inputs()
    grad_outputs = grad_outputs_for(op(functional, *inputs))
    arrays = [[jax.dlpack.from_dlpack(x) for x in tensors] for tensors in (inputs, grad_outputs)]

    @jax.jit
    def whole(inputs: list[Any], grad_outputs: list[Any]) -> Sequence[Any]:
        if direction == "forward":
            return op(seqfuse.jax, *inputs)
        outputs, backward = jax.vjp(lambda *x: list(op(seqfuse.jax, *x)), *inputs)
        return [*outputs, *backward(grad_outputs)]

    in_torch = run_of(partial(op, functional), inputs, direction)
    for ours, wanted in zip(whole(*arrays), in_torch(), strict=True):
        if not torch.equal(from_dlpack(ours), wanted):
            raise ArithmeticError("JAX and PyTorch give different results")
    theirs = _microseconds(in_torch, lambda _: torch.cuda.synchronize())
    mine = _microseconds(partial(whole, *arrays), jax.block_until_ready)
    return {
        "JAX": f"{mine:.0f}",
        "PyTorch": f"{theirs:.0f}",
        "JAX / PyTorch": f"{mine / theirs:.2f}",
    }


def _lstm_inputs(seq_len: int, batch_size: int, hidden: int) -> list[torch.Tensor]:
    x = torch.randn(seq_len, batch_size, hidden, device="cuda", dtype=torch.bfloat16)
    return [x, *(x.new_empty(4 * hidden, hidden).normal_(std=0.5 / hidden**0.5) for _ in range(2))]


def rows() -> Iterator[Figures]:
    rotated = rope.SHAPES[0]
    families: list[tuple[str, _Op, Callable[..., list[torch.Tensor]], Sequence[Any]]] = [
        ("fused_rope", lambda F, *x: F.fused_rope(*x, style="half"), rope.heads_for, [rotated]),
        (
            "fused_lstm",
            lambda F, *x: F.fused_lstm(*x, time_major=True)[:1],
            lambda shape: _lstm_inputs(*shape),
            [(512, 64, 1024), (256, 512, 512)],
        ),
        (
            "generalized_delta_rule",
            lambda F, *x: F.generalized_delta_rule(*x, decay="log")[:1],
            rwkv7.tokens_for,
            rwkv7.SHAPES,
        ),
        (
            "fused_mamba3_scan",
            lambda F, *x: F.fused_mamba3_scan(*x)[:1],
            mamba3.inputs_for,
            mamba3.SHAPES,
        ),
    ]
    for direction in ("forward", "training"):
        for name, op, make_inputs, shapes in families:
            for shape in shapes:
                yield Figures(
                    f"Through JAX, {direction}",
                    f"`{name}`, {str(shape).strip('()')}",
                    partial(_cells, op, partial(make_inputs, shape), direction),
                )
