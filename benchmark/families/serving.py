"""What the serving arguments cost in each scan, in bfloat16. Each is set beside a plain call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import seqfuse
from seqfuse.torch import functional as F

from ..measure import copy_of, median_times
from ..row import Figures
from . import gated_delta, mamba2, mamba3, mamba3_mimo, rwkv7

TITLE = "Serving"
PACKAGES = ["torch"]

PREFILLS = [(4, 4096), (32, 512), (256, 64), (1, 16384)]  # the sequences, and their length
SNAPSHOT_EVERY = 256
STEP_BATCH, DRAFT_TOKENS = 128, 4


@dataclass(frozen=True)
class Scan:
    name: str
    inputs: Callable[[int, int], Sequence[Tensor]]  # by batch_size and seq_len
    # These take the inputs, the state and the serving arguments. Their second result is the state.
    prefill: Callable[..., Any]
    step: Callable[..., Any]

    def pool(self, rows: int, dtype: torch.dtype = torch.float32) -> Any:
        """Mamba-3's state is a tuple, of which only s takes the dtype."""
        state = self.prefill(self.inputs(rows, 1), None)[1]
        if isinstance(state, Tensor):
            return state.to(dtype)
        return [part.to(dtype) if index == 1 else part for index, part in enumerate(state)]


def _gated(name: str, per_channel: bool, key_heads: int) -> Scan:
    def call(op: Callable[..., Any], x: Sequence[Tensor], **options: Any) -> Any:
        return op(*x[:5], A_log=x[5], dt_bias=x[6], **gated_delta.FUSED, **options)

    return Scan(
        name,
        lambda *leading: gated_delta.Case(per_channel, leading[0], leading[1], key_heads).inputs(),
        lambda x, state, **serving: call(
            F.gated_delta_rule, x, initial_state=state, output_final_state=True, **serving
        ),
        lambda x, state, **serving: call(F.gated_delta_rule_step, x, state=state, **serving),
    )


def _mamba2(op: Callable[..., Any], x: Sequence[Tensor], **options: Any) -> Any:
    return op(*x[:5], D=x[5], dt_bias=x[6], dt_softplus=True, **options)


def _rwkv7(op: Callable[..., Any], x: Sequence[Tensor], state: Any, **serving: Any) -> Any:
    return op(*x, state, decay="log", **serving)


def _mamba3(name: str, inputs: Callable[..., list[Tensor]], scan: Any, step: Any) -> Scan:
    return Scan(
        name,
        lambda *leading: inputs((*leading, 32, 64, 128)),
        lambda x, state, **serving: scan(*x, state, True, **serving),
        lambda x, state, **serving: step(*x, state=state, **serving),
    )


SCANS = [
    Scan(
        "RWKV-7",
        lambda rows, length: rwkv7.tokens_for((rows, length, 64, 64)),
        partial(_rwkv7, F.generalized_delta_rule),
        partial(_rwkv7, F.generalized_delta_rule_step),
    ),
    _gated("Gated DeltaNet", False, 16),
    _gated("KDA", True, 32),
    Scan(
        "Mamba-2",
        lambda rows, length: mamba2.inputs_for((rows, length, 64, 64, 128, 8)),
        lambda x, state, **serving: _mamba2(
            F.fused_mamba2_scan, x, initial_states=state, return_final_states=True, **serving
        ),
        lambda x, state, **serving: _mamba2(F.fused_mamba2_step, x, state=state, **serving),
    ),
    _mamba3("Mamba-3", mamba3.inputs_for, F.fused_mamba3_scan, F.fused_mamba3_step),
    _mamba3(
        "Multi-input Mamba-3",
        mamba3_mimo.inputs_for,
        F.fused_mamba3_mimo_scan,
        F.fused_mamba3_mimo_step,
    ),
]


def _prefill(scan: Scan, sequences: int, length: int) -> dict[str, str]:
    bounds = length * torch.arange(sequences + 1, device="cuda")
    plain = partial(scan.prefill, scan.inputs(1, sequences * length), cu_seqlens=bounds)
    pooled = partial(plain, state_indices=torch.randperm(2 * sequences, device="cuda")[:sequences])
    pool = scan.pool(2 * sequences)
    times = median_times(
        {
            "Plain": partial(plain, scan.pool(sequences)),
            "Pool": partial(pooled, pool),
            "bfloat16 pool": partial(pooled, scan.pool(2 * sequences, torch.bfloat16)),
            "Pool and snapshots": partial(pooled, pool, snapshot_every=SNAPSHOT_EVERY),
            "Pool, batch-invariant": seqfuse.batch_invariant()(partial(pooled, pool)),
        }
    )
    return {name: f"{each:.0f}" for name, each in times.items()}


def _step(scan: Scan, tokens: int, dtype: torch.dtype) -> dict[str, str]:
    """The copy moves as many bytes as the step reads and writes of the states."""
    rows = torch.randperm(STEP_BATCH * tokens, device="cuda").view(STEP_BATCH, tokens)
    pool = scan.pool(rows.numel(), dtype)
    size = sum(part.nbytes for part in ([pool] if isinstance(pool, Tensor) else pool))
    serving = {"state_indices": rows[:, 0], "save_indices": rows if tokens > 1 else None}
    step = partial(scan.step, scan.inputs(STEP_BATCH, tokens), pool, **serving)
    times = median_times({"Step": step, "Copy": copy_of(size + size // tokens)})
    cells = {name: f"{each:.0f}" for name, each in times.items()}
    return {**cells, "Step / copy": f"{times['Step'] / times['Copy']:.2f}"}


def rows() -> Iterator[Figures]:
    for scan, (sequences, length) in itertools.product(SCANS, PREFILLS):
        name = f"{scan.name}, {sequences}, {length}"
        yield Figures("Packed prefill", name, partial(_prefill, scan, sequences, length))
    tables = {1: "A step on a pool", DRAFT_TOKENS: f"Verifying {DRAFT_TOKENS} tokens"}
    for tokens, scan, dtype in itertools.product(tables, SCANS, [torch.float32, torch.bfloat16]):
        name = f"{scan.name}, {str(dtype).removeprefix('torch.')} pool"
        yield Figures(tables[tokens], name, partial(_step, scan, tokens, dtype))
