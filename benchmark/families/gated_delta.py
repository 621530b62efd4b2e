"""Gated DeltaNet and KDA, against flash-linear-attention, FlashQLA and cuDNN.

Our times and flash-linear-attention's include the L2 norms, the gate and beta's sigmoid. FlashQLA
and cuDNN get those results ready-made. So only v's gradient is the same for all, and compared.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch import functional as F

from ..passes import Function, grad_outputs_for, randn, run_of
from ..row import OURS, Row, Run

TITLE = "The gated delta rule"
PACKAGES = ["torch", "triton", "fla-core", "flash-qla", "nvidia-cudnn-frontend"]
FLA, FLASH_QLA, CUDNN = "flash-linear-attention", "FlashQLA", "cuDNN"

os.environ["FLA_FLASH_QLA"] = "0"  # or it would hand its calls to the next column's peer

HEADS, DIM = 32, 128
SAMPLE = (slice(1), slice(None), slice(2))  # the heads that are also run in float64
FUSED: dict[str, Any] = dict.fromkeys(
    ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True
)


@dataclass(frozen=True)
class Case:
    per_channel: bool
    batch_size: int
    seq_len: int
    key_heads: int
    log_decay: float | None = None  # by default the heads' means run from -1e-4 to -1
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        rule = "KDA" if self.per_channel else "Gated DeltaNet"
        parts = [rule, self.batch_size, self.seq_len, self.key_heads, HEADS, DIM]
        if self.log_decay is not None:
            parts.append(f"log decay {self.log_decay:g}")
        if self.dtype != torch.bfloat16:
            parts.append(str(self.dtype).removeprefix("torch."))
        return ", ".join(map(str, parts))

    def inputs(self) -> list[Tensor]:
        """q, k, v, g, beta, A_log and dt_bias, before the norms, the gate and the sigmoid."""
        leading, channels = (self.batch_size, self.seq_len), [DIM] * self.per_channel
        q, k = (randn(*leading, self.key_heads, DIM) for _ in range(2))
        v, beta = randn(*leading, HEADS, DIM), randn(*leading, HEADS)
        g, rates = randn(*leading, HEADS, *channels) / 2, torch.logspace(-4, 0, HEADS)
        if self.log_decay is not None:
            g, rates = torch.zeros_like(g), torch.full_like(rates, -self.log_decay)
        bias = torch.full([math.prod([HEADS, *channels])], math.log(math.e - 1))  # a softplus of 1
        return [*(x.to(self.dtype) for x in (q, k, v, g, beta)), rates.log().cuda(), bias.cuda()]

    def traffic(self, training: bool) -> int:
        values = HEADS * DIM
        inputs = 2 * self.key_heads * DIM + values + (values if self.per_channel else HEADS) + HEADS
        each = 3 * inputs + 2 * values if training else inputs + values
        return self.batch_size * self.seq_len * each * self.dtype.itemsize


SHAPES = [
    Case(False, 4, 4096, 16),
    Case(False, 1, 32768, 16),
    Case(True, 4, 4096, 32),
    Case(True, 1, 32768, 32),
]
STEEP = [replace(case, log_decay=log) for case in SHAPES for log in (-5, -30)]
STEPS = [Case(False, 128, 1, 16), Case(True, 128, 1, 32)]


def _fused(op: Callable[..., Any], **options: Any) -> Function:
    def call(*x: Tensor) -> Any:
        q, k, v, g, beta, A_log, dt_bias = x
        return op(q=q, k=k, v=v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias, **FUSED, **options)

    return call


def _ready_made(*inputs: Tensor) -> list[Tensor]:
    q, k, v, g, beta, A_log, dt_bias = inputs
    q, k = (torch.nn.functional.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
    rates = A_log.exp()[:, None] if g.ndim == 4 else A_log.exp()
    g = -rates * torch.nn.functional.softplus(g + dt_bias.view(g.shape[2:]))
    return [q, k, v, g, beta.float().sigmoid()]


def _cudnn(case: Case, inputs: list[Tensor]) -> tuple[Function, list[Tensor]]:
    """It takes packed sequences, and gets as many key heads as value heads."""
    from cudnn.linear_attention.ops import gated_delta_net, kimi_delta_attention

    op = kimi_delta_attention if case.per_channel else gated_delta_net
    bounds = case.seq_len * torch.arange(case.batch_size + 1, dtype=torch.int32, device="cuda")

    def call(*x: Tensor) -> list[Tensor]:
        return [op(*(each.flatten(0, 1) for each in x), bounds)[0].view_as(x[2])]

    q, k, *others = _ready_made(*inputs)
    return call, [*(x.repeat_interleave(HEADS // case.key_heads, 2) for x in (q, k)), *others]


def _scan(name: str, case: Case) -> tuple[Function, list[Tensor]]:
    inputs = case.inputs()
    if name == OURS:
        return _fused(F.gated_delta_rule), inputs
    if name == FLA:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.kda import chunk_kda

        return _fused(chunk_kda if case.per_channel else chunk_gated_delta_rule), inputs
    if name == FLASH_QLA:
        import flash_qla

        return flash_qla.chunk_gated_delta_rule, _ready_made(*inputs)
    return _cudnn(case, inputs)


def scan_of(name: str, case: Case, direction: str) -> Run:
    """Its results are y, and in training v's gradient."""
    scan, inputs = _scan(name, case)
    run = run_of(lambda *x: scan(*x)[:1], inputs, direction)
    return lambda: run()[0:4:3]


def exact_scan(case: Case) -> Sequence[Tensor]:
    """Those results for the sample, from the CPU kernel in float64."""
    q, k, v, g, beta, A_log, dt_bias = case.inputs()
    (y_grad,) = grad_outputs_for([v])
    q, k = (x[:1].repeat_interleave(HEADS // case.key_heads, 2) for x in (q, k))
    inputs = [x[SAMPLE] for x in (q, k, v, g, beta)]
    inputs += [x.view(HEADS, -1)[SAMPLE[2]].flatten() for x in (A_log, dt_bias)]
    inputs = [x.cpu().double().requires_grad_() for x in inputs]
    y = _fused(F.gated_delta_rule)(*inputs)[0]
    grads = torch.autograd.grad(y, inputs[2], y_grad[SAMPLE].cpu().double())
    return [x.detach().cuda() for x in (y, *grads)]


def _step(name: str, case: Case, state_v_first: bool, in_place: bool) -> Run:
    inputs, state = case.inputs(), randn(case.batch_size, HEADS, DIM, DIM, wide=True)
    if name == OURS:
        op: Callable[..., Any] = F.gated_delta_rule_step
        rows = torch.arange(case.batch_size, device="cuda") if in_place else None
        options = {"state": state, "state_indices": rows}
    else:
        from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
        from fla.ops.kda import fused_recurrent_kda

        op = fused_recurrent_kda if case.per_channel else fused_recurrent_gated_delta_rule
        options = {"initial_state": state}
        op = partial(op, output_final_state=True)
    return partial(_fused(op, state_v_first=state_v_first, **options), *inputs)


def _contenders(case: Case) -> list[str]:
    return [OURS, FLA, CUDNN] if case.per_channel else [OURS, FLA, FLASH_QLA, CUDNN]


def warm_up() -> None:
    for case, direction in itertools.product(SHAPES, ["forward", "training"]):
        scan_of(FLA, replace(case, seq_len=256), direction)()
    for case, state_v_first in itertools.product(STEPS, [False, True]):
        _step(FLA, case, state_v_first, False)()


def rows() -> Iterator[Row]:
    for direction, case in itertools.product(["forward", "training"], [*SHAPES, *STEEP]):
        yield Row(
            f"`gated_delta_rule`, {direction}",
            str(case),
            {name: partial(scan_of, name, case, direction) for name in _contenders(case)},
            tolerance=1e-2,
            traffic=case.traffic(direction == "training"),
            peers_may_decline=True,
            exact=(partial(exact_scan, case), SAMPLE),
        )
    for case, v_first, in_place in itertools.product(STEPS, [False, True], [False, True]):
        yield Row(
            "`gated_delta_rule_step`",
            f"{case}, {'pool' if in_place else 'new state'}{', `state_v_first`' * v_first}",
            {name: partial(_step, name, case, v_first, in_place) for name in (OURS, FLA)},
            tolerance=1e-2,
            traffic=case.traffic(False) + 8 * case.batch_size * HEADS * DIM * DIM,
        )
