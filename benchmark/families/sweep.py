"""Seeded shapes away from the other families' rows, to show any cliff."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..row import OURS, Row, Run
from . import mamba3, rnn, rope, rwkv7

TITLE = "Other shapes"
PACKAGES = ["torch", "triton", "nvidia-cudnn-cu13", "liger-kernel", "fla-core", "mamba-ssm"]

BATCHES = [1, 3, 100]
LENGTHS = [1, 17, 1000, 4097]
HIDDEN_SIZES = [128, 300, 650, 1500]
HEAD_SIZES = [32, 80, 96, 256]
HEADS = [2, 3, 8]
UNEQUAL = [1, 4097, 17, 2, 1000, 64, 3, 9000]  # the lengths in a packed batch
DIRECTIONS = ["forward", "training"]
MODES = ["tf32", "bf16", "fp16"]
RECURRENT = "Other LSTMs and GRUs"


def _draw(count: int, *choices: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Random combinations, in which each value comes up before any comes again."""
    generator = random.Random(count)
    columns = [
        [x for _ in range(count) for x in generator.sample(each, len(each))] for each in choices
    ]
    return itertools.islice(zip(*columns, strict=False), count)


def _name(*parts: object) -> str:
    return ", ".join(map(str, parts))


def _recurrent_rows() -> Iterator[Row]:
    for *sizes, cell, mode, train in _draw(
        16, LENGTHS, BATCHES, HIDDEN_SIZES, ["LSTM", "GRU"], MODES, [False, True]
    ):
        name = _name(*sizes, cell, mode, "training" if train else "inference")
        yield rnn.row_for(RECURRENT, name, cell, mode, tuple(sizes), train)


def _packed_recurrent_rows() -> Iterator[Row]:
    """One long sequence beside many short ones."""
    generator = random.Random(0)
    for seq_len, hidden, cell, mode, train in _draw(
        4, LENGTHS[2:], HIDDEN_SIZES, ["LSTM", "GRU"], MODES, [False, True]
    ):
        lengths = [*generator.choices(range(1, 65), k=BATCHES[-1] - 1), seq_len]
        shape = seq_len, len(lengths), hidden
        name = _name(*shape, cell, mode, "training" if train else "inference", "packed")
        yield rnn.row_for(RECURRENT, name, cell, mode, shape, train, lengths)


def _rotary_rows() -> Iterator[Row]:
    for batch_size, seq_len, heads, dim, style in _draw(
        8, BATCHES, LENGTHS, HEADS, HEAD_SIZES, ["half", "interleaved"]
    ):
        shape = rope.Shape(batch_size, seq_len, 2 * heads, heads, dim)
        yield rope.row_for("Other shapes of `fused_rope`, forward", shape, style, "forward")


def _bounds() -> Tensor:
    return torch.tensor([0, *itertools.accumulate(UNEQUAL)], dtype=torch.int32, device="cuda")


def _scan_row(
    op: str,
    name: str,
    scan_of: Callable[[str], Run],
    peer: str,
    traffic: int,
    exact: tuple[Run, tuple[slice, ...]],
) -> Row:
    contenders = {key: partial(scan_of, key) for key in (OURS, peer)}
    return Row(
        f"Other shapes of `{op}`",
        name,
        contenders,
        1e-2,
        traffic,
        peers_may_decline=True,
        exact=exact,
    )


def _rwkv7_row(shape: Any, direction: str, dtype: torch.dtype, bounds: Tensor | None = None) -> Row:
    packed = ["packed"] * (bounds is not None)
    return _scan_row(
        "generalized_delta_rule",
        _name(*shape, str(dtype).removeprefix("torch."), direction, *packed),
        partial(rwkv7.scan_of, shape=shape, direction=direction, dtype=dtype, bounds=bounds),
        rwkv7.FLA,
        rwkv7.traffic_of(shape, direction == "training"),
        (partial(rwkv7.exact_scan, shape, dtype, bounds), rwkv7.SAMPLE),
    )


def _rwkv7_rows() -> Iterator[Row]:
    dtypes = [torch.bfloat16, torch.float16]
    for *sizes, direction, dtype in _draw(
        4, BATCHES, LENGTHS, HEADS, HEAD_SIZES, DIRECTIONS, dtypes
    ):
        yield _rwkv7_row(tuple(sizes), direction, dtype)
    yield _rwkv7_row((1, 4097, 2, 256), "training", torch.bfloat16)
    yield _rwkv7_row((1, sum(UNEQUAL), 8, 64), "training", torch.bfloat16, _bounds())


def _mamba3_row(shape: Any, direction: str, bounds: Tensor | None = None) -> Row:
    return _scan_row(
        "fused_mamba3_scan",
        _name(*shape, direction, *["packed"] * (bounds is not None)),
        partial(mamba3.scan_of, shape=shape, direction=direction, bounds=bounds),
        mamba3.PEER,
        mamba3.traffic_of(shape, direction == "training"),
        (partial(mamba3.exact_scan, shape, bounds), ())
        if direction == "training"
        else (partial(mamba3.exact_first_output, shape), (slice(1),)),
    )


def _mamba3_rows() -> Iterator[Row]:
    """The peer takes only powers of two, and its angles' gradients drift along a sequence."""
    for *sizes, direction in _draw(4, BATCHES, LENGTHS, HEADS, [32, 256], [64, 128], DIRECTIONS):
        yield _mamba3_row(tuple(sizes), direction)
    yield _mamba3_row((1, sum(UNEQUAL), 8, 64, 128), "training", _bounds())


def rows() -> Iterator[Row]:
    for family in (
        _rotary_rows,
        _recurrent_rows,
        _packed_recurrent_rows,
        _rwkv7_rows,
        _mamba3_rows,
    ):
        yield from family()
