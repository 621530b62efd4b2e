"""RWKV-7 in bfloat16, against flash-linear-attention and torch.compile."""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from seqfuse.torch import functional as F

from ..passes import Function, compiled, grad_outputs_for, randn, run_of
from ..row import OURS, Row, Run

TITLE = "RWKV-7"
PACKAGES = ["torch", "triton", "fla-core", "tilelang"]
FLA = "flash-linear-attention"
TILELANG = f"{FLA}, TileLang"

_Shape = tuple[int, int, int, int]  # batch_size, seq_len, num_heads, head_dim

SHAPES: list[_Shape] = [(8, 4096, 64, 64), (8, 4096, 32, 128), (1, 16384, 32, 64)]
STEP_SHAPE: _Shape = (128, 1, 64, 64)
SAMPLE = (slice(1), slice(None), slice(2))  # the heads that are also run in float64


def tokens_for(shape: _Shape, log_decay: float | None = None) -> list[Tensor]:
    """r, log d, k, v, a and b."""
    r, logits, k, v, direction, rate = (randn(*shape) for _ in range(6))
    unit = torch.nn.functional.normalize(direction, dim=-1)
    w = -math.exp(-0.5) * (2 * logits - 2).sigmoid()
    return [r, w if log_decay is None else w.fill_(log_decay), k, v, -unit, unit * rate.sigmoid()]


def fla_scan(training: bool, tilelang: bool = False) -> Function:
    """On Hopper the size of the chunks picks the back end, and is the fastest for it."""
    from fla.ops.rwkv7 import chunk_rwkv7

    if tilelang:
        importlib.import_module("tilelang")
    return partial(
        chunk_rwkv7,
        output_final_state=True,
        safe_gate=True,
        lower_bound=-math.exp(-0.5),
        chunk_size=32 if tilelang else 64,
        disable_recompute=training,
    )


def scan_of(
    name: str,
    shape: _Shape,
    direction: str,
    dtype: torch.dtype = torch.bfloat16,
    bounds: Tensor | None = None,
    log_decay: float | None = None,
) -> Run:
    ours: Function = partial(F.generalized_delta_rule, decay="log")
    scan = ours if name == OURS else fla_scan(direction == "training", name == TILELANG)
    return run_of(
        lambda *x: scan(*x, cu_seqlens=bounds)[:1],
        [x.to(dtype) for x in tokens_for(shape, log_decay)],
        direction,
    )


def exact_scan(
    shape: _Shape,
    dtype: torch.dtype = torch.bfloat16,
    bounds: Tensor | None = None,
    log_decay: float | None = None,
) -> Sequence[Tensor]:
    """The results of a training row for the sample, from the CPU kernel in float64."""
    tokens = [x.to(dtype) for x in tokens_for(shape, log_decay)]
    inputs = [x[SAMPLE].cpu().double().requires_grad_() for x in tokens]
    scan: Function = partial(F.generalized_delta_rule, decay="log")
    y = scan(*inputs, cu_seqlens=None if bounds is None else bounds.cpu())[0]
    grads = torch.autograd.grad(y, inputs, grad_outputs_for(tokens[:1])[0][SAMPLE].cpu().double())
    return [x.detach().cuda() for x in (y, *grads)]


def _step(name: str, in_place: bool) -> Run:
    batch_size, _, heads, dim = STEP_SHAPE
    tokens, state = tokens_for(STEP_SHAPE), randn(batch_size, heads, dim, dim).float()
    if name == OURS:
        rows = torch.arange(batch_size, device="cuda") if in_place else None
        step: Function = partial(F.generalized_delta_rule_step, decay="log", state_indices=rows)
        return lambda: step(*tokens, state)
    from fla.ops.rwkv7 import fused_mul_recurrent_rwkv7  # its kernel for decoding

    r, w, k, v, a, b = tokens
    inputs, transposed = (r, w, k, v, -a, (b / -a).nan_to_num()), state.mT.contiguous()

    def run() -> Sequence[Tensor]:
        y, after = fused_mul_recurrent_rwkv7(
            *inputs, initial_state=transposed, output_final_state=True
        )
        return y, after.mT

    return run


def _plain_shift(x: Tensor, *mus: Tensor) -> list[Tensor]:
    change = torch.nn.functional.pad(x, (0, 0, 1, -1)) - x
    return [x + change * mu for mu in mus]


def plain_key(k: Tensor, rate: Tensor, k_k: Tensor, k_a: Tensor) -> list[Tensor]:
    unit = torch.nn.functional.normalize(k * k_k, dim=-1)
    return [k * (1 + (rate - 1) * k_a), -unit, unit * rate]


def plain_output(*inputs: Tensor) -> list[Tensor]:
    y, r, k, v, g, r_k, weight, bias = inputs
    normed = torch.nn.functional.layer_norm(y, y.shape[-1:], eps=64e-5) * weight + bias
    return [(normed + (r * k * r_k).sum(-1, keepdim=True) * v) * g]


def _shift(x: Tensor, *mus: Tensor) -> Sequence[Tensor]:
    return F.fused_token_shift(x, mus)[0]  # type: ignore[no-any-return]


def _around(
    make: Callable[[], Function], shape: Sequence[int], counts: tuple[int, int], direction: str
) -> Run:
    tokens = [randn(*shape) for _ in range(counts[0])]
    return run_of(make(), [*tokens, *(randn(*shape[2:]) for _ in range(counts[1]))], direction)


def _rows_around() -> Iterator[Row]:
    heads = SHAPES[0]
    flat = (*heads[:2], heads[2] * heads[3])
    # The counts are of token inputs, parameters and outputs.
    ops: list[tuple[str, Function, Function, Sequence[int], tuple[int, int, int]]] = [
        ("token shift, one mu", _shift, _plain_shift, flat, (1, 1, 1)),
        ("token shift, six mu", _shift, _plain_shift, flat, (1, 6, 6)),
        ("key", F.fused_rwkv7_key, plain_key, heads, (2, 2, 3)),
        ("output", lambda *x: [F.fused_rwkv7_output(*x)], plain_output, heads, (5, 3, 1)),
    ]
    for direction, (name, ours, plain, shape, counts) in itertools.product(
        ["forward", "backward"], ops
    ):
        makers = {OURS: partial(lambda f: f, ours), "torch.compile": partial(compiled, plain)}
        yield Row(
            f"Around the recurrence, {direction}",
            f"{', '.join(map(str, heads))}, {name}",
            {
                key: partial(_around, make, shape, counts[:2], direction)
                for key, make in makers.items()
            },
            tolerance=1e-2,
            traffic=2
            * math.prod(shape)
            * (counts[0] * (1 + (direction == "backward")) + counts[2]),
        )


def traffic_of(shape: _Shape, training: bool) -> int:
    return 2 * math.prod(shape) * (20 if training else 7)


def warm_up() -> None:
    for shape, direction in itertools.product(SHAPES, ["forward", "training"]):
        scan_of(FLA, (shape[0], 256, *shape[2:]), direction)()
    _step(FLA, False)()


def rows() -> Iterator[Row]:
    for direction, shape in itertools.product(["forward", "training"], SHAPES):
        training = direction == "training"
        yield Row(
            f"`generalized_delta_rule`, {direction}",
            ", ".join(map(str, shape)),
            {name: partial(scan_of, name, shape, direction) for name in (OURS, FLA, TILELANG)},
            tolerance=1e-2 if training else 2e-2,  # in the latter both sides round
            traffic=traffic_of(shape, training),
            exact=(partial(exact_scan, shape), SAMPLE) if training else None,
        )
    for in_place in (False, True):
        yield Row(
            "`generalized_delta_rule_step`",
            f"{', '.join(map(str, STEP_SHAPE))}, {'pool' if in_place else 'new state'}",
            {name: partial(_step, name, in_place) for name in (OURS, FLA)},
            tolerance=1e-2,
            traffic=math.prod(STEP_SHAPE) * (8 * STEP_SHAPE[3] + 2 * 7),
        )
    yield from _rows_around()
