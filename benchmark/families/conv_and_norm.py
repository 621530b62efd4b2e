"""The convolution and the norm around a recurrence, at Qwen3.5's sizes and in bfloat16."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

from seqfuse.torch import functional as F

from ..passes import Function, compiled, randn, run_of
from ..row import OURS, Row, Run

TITLE = "The causal convolution and the gated norm"
PACKAGES = ["torch", "triton", "fla-core"]
FLA, COMPILED = "flash-linear-attention", "torch.compile"

CHANNELS, WIDTH = 8192, 4
GATE_CHANNELS = 4096  # which follow the convolution's in a packed projection
SEQUENCE = 1000  # tokens, of a packed sequence and of the padding
CONVS = [
    (4, 4096, "channels last"),
    (1, 32768, "channels last"),
    (4, 4096, "slice"),
    (4, 4096, "channels first"),
    (4, 4095, "channels first"),
    (4, 4096, "left padding"),
    (1, 16384, "packed"),
    (4, 4096, "pool"),
    (1, 16384, "packed, pool"),
]
STEP_BATCH_SIZES = [1, 128, 2048]
DRAFT = 4  # tokens, of a step that saves its states
# x's shape, the activation, and for Mamba-2's form, which gates first, the size of a group.
NORMS = [
    ((4, 4096, 32, 128), "silu", None),
    ((4, 4096, 32, 128), "sigmoid", None),
    ((4, 4096, 8192), "silu", 1024),
    ((4, 4096, 5120), "silu", 5120),
]


def _plain_conv(x: Tensor, weight: Tensor) -> list[Tensor]:
    z = conv1d(x.mT, weight[:, None], padding=WIDTH - 1, groups=CHANNELS)
    return [silu(z[..., : x.shape[1]]).mT]


def _conv(name: str, batch_size: int, seq_len: int, kind: str, direction: str) -> Run:
    wide = CHANNELS + GATE_CHANNELS * (kind == "slice")
    x, weight = randn(batch_size, seq_len, wide)[..., :CHANNELS], randn(CHANNELS, WIDTH) / 2
    x = x.mT.contiguous().mT if kind == "channels first" else x
    options: dict[str, Any] = {"activation": "silu"}
    if "packed" in kind:
        options["cu_seqlens"] = torch.tensor([*range(0, seq_len, SEQUENCE), seq_len], device="cuda")
    if "pool" in kind:
        count = math.ceil(seq_len / SEQUENCE) if "packed" in kind else batch_size
        options["initial_state"] = randn(2 * count, CHANNELS, WIDTH - 1)
        options["state_indices"] = 2 * torch.arange(count, device="cuda")
    if kind == "left padding":
        starts = torch.linspace(0, SEQUENCE, batch_size, device="cuda")
        options["mask"] = torch.arange(seq_len, device="cuda") >= starts[:, None]
    if name == COMPILED:
        return run_of(compiled(_plain_conv), [x, weight], direction)
    op: Callable[..., Any] = F.causal_conv1d
    if name == FLA:
        from fla.modules.causal_conv1d import causal_conv1d

        op = causal_conv1d
    return run_of(lambda *inputs: op(*inputs, **options)[:1], [x, weight], direction)


def _plain_step(x: Tensor, weight: Tensor, state: Tensor) -> list[Tensor]:
    window = torch.cat([state, x[..., None]], 2)
    return [silu((window * weight).sum(2)), window[..., 1:].contiguous()]


def _step(name: str, batch_size: int, in_place: bool) -> Run:
    """flash-linear-attention's state also holds the input that has left the window."""
    x, weight = randn(batch_size, CHANNELS), randn(CHANNELS, WIDTH) / 2
    cache = x[..., None].repeat(1, 1, WIDTH)  # which no number of steps changes
    state = cache[..., 1:].contiguous()
    if name == FLA:
        from fla.modules.causal_conv1d import causal_conv1d_update

        return lambda: causal_conv1d_update(x, cache, weight=weight, activation="silu")[:1]
    if name == COMPILED:
        step = compiled(_plain_step)
        return lambda: step(x, weight, state)[:1]
    rows = torch.arange(batch_size, device="cuda") if in_place else None
    ours = partial(F.causal_conv1d_step, state=state, activation="silu", state_indices=rows)
    return lambda: ours(x, weight)[:1]


def _saving_step(batch_size: int) -> Run:
    x, weight = randn(batch_size, DRAFT, CHANNELS), randn(CHANNELS, WIDTH) / 2
    rows = torch.arange(batch_size * (1 + DRAFT), device="cuda").view(batch_size, -1)
    options: dict[str, Any] = {"state_indices": rows[:, 0], "save_indices": rows[:, 1:]}
    pool = randn(rows.numel(), CHANNELS, WIDTH - 1)
    return lambda: F.causal_conv1d_step(x, weight, state=pool, activation="silu", **options)[:1]


def _norm_function(name: str, activation: str, group_size: int | None) -> Function:
    def plain(x: Tensor, gate: Tensor, weight: Tensor) -> list[Tensor]:
        factor = silu(gate.float()) if activation == "silu" else gate.float().sigmoid()
        u = (x * factor).unflatten(-1, (-1, group_size)) if group_size else x.float()
        normed = (u * (u.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).view_as(x) * weight
        return [(normed if group_size else normed * factor).to(x.dtype)]

    if name == COMPILED:
        return compiled(plain)
    options: dict[str, Any] = {"norm_before_gate": not group_size, "group_size": group_size}
    if name == OURS:
        return lambda *x: [F.fused_gated_rms_norm(*x, activation=activation, **options)]
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.modules.norm.layernorm_gated import rmsnorm_fn

    if group_size:
        return lambda x, gate, weight: [rmsnorm_fn(x, weight, None, gate, **options)]
    return lambda x, gate, weight: [rms_norm_gated(x, gate, weight, None, activation)]


def _norm(
    name: str, shape: Sequence[int], activation: str, group_size: int | None, direction: str
) -> Run:
    inputs = [randn(*shape), randn(*shape), randn(shape[-1])]
    return run_of(_norm_function(name, activation, group_size), inputs, direction)


def rows() -> Iterator[Row]:
    everyone, directions = [OURS, FLA, COMPILED], ["forward", "backward"]
    for direction, (batch_size, seq_len, kind) in itertools.product(directions, CONVS):
        if (kind, direction) == ("slice", "backward"):  # whose run would make x dense
            continue
        if "pool" in kind and direction == "backward":
            continue
        peers = {"left padding": [], "packed": [FLA]}.get(kind, [FLA, COMPILED])
        names = [OURS] if "pool" in kind else [OURS, *peers]
        yield Row(
            f"`causal_conv1d`, {direction}",
            f"{batch_size}, {seq_len}, {CHANNELS}, {kind}",
            {name: partial(_conv, name, batch_size, seq_len, kind, direction) for name in names},
            tolerance=1e-2,
            traffic=2 * batch_size * seq_len * CHANNELS * (2 if direction == "forward" else 3),
        )
    for batch_size, in_place in itertools.product(STEP_BATCH_SIZES, [False, True]):
        yield Row(
            "`causal_conv1d_step`",
            f"{batch_size}, {CHANNELS}, {'pool' if in_place else 'new state'}",
            {name: partial(_step, name, batch_size, in_place) for name in everyone},
            tolerance=1e-2,
            traffic=2 * batch_size * CHANNELS * 2 * WIDTH,
        )
    for batch_size in STEP_BATCH_SIZES:
        yield Row(
            "`causal_conv1d_step`",
            f"{batch_size}, {CHANNELS}, pool, {DRAFT} tokens saved",
            {OURS: partial(_saving_step, batch_size)},
            tolerance=1e-2,
            traffic=2 * batch_size * CHANNELS * (2 * DRAFT + (1 + DRAFT) * (WIDTH - 1)),
        )
    for direction, (shape, activation, size) in itertools.product(directions, NORMS):
        form = f"gate first, groups of {size}" if size else activation
        yield Row(
            f"`fused_gated_rms_norm`, {direction}",
            f"{', '.join(map(str, shape))}, {form}",
            {name: partial(_norm, name, shape, activation, size, direction) for name in everyone},
            tolerance=1e-2,
            traffic=2 * math.prod(shape) * (3 if direction == "forward" else 5),
        )
