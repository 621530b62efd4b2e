"""The rotary ops against plain PyTorch, torch.compile and Liger, in bfloat16.

The peers always get their sin and cos tables ready-made, which is their fastest setting.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch import functional as F

from ..passes import compiled, run_of
from ..row import OURS, Row, Run

TITLE = "Rotary embedding"
PACKAGES = ["torch", "triton", "liger-kernel"]

_Function = Callable[..., Sequence[Any]]
_Maker = Callable[["Shape", str], _Function]  # takes a shape and a style


@dataclass(frozen=True)
class Shape:
    batch_size: int
    seq_len: int
    num_heads: int
    num_kv_heads: int
    head_dim: int

    def __str__(self) -> str:
        return ", ".join(map(str, vars(self).values()))

    def bytes(self, heads: int) -> int:
        return 2 * self.batch_size * self.seq_len * heads * self.head_dim

    def random(self, *trailing: int) -> Tensor:
        size = (self.batch_size, self.seq_len, *trailing)
        return torch.randn(size, dtype=torch.bfloat16, device="cuda")

    def angles(self) -> Tensor:
        """[seq_len, head_dim / 2]"""
        steps = torch.arange(0, self.head_dim, 2, dtype=torch.float64, device="cuda")
        positions = torch.arange(self.seq_len, dtype=torch.float64, device="cuda")
        return torch.outer(positions, 10000 ** (-steps / self.head_dim))

    def tables(self, style: str) -> tuple[Tensor, Tensor]:
        """sin and cos, [seq_len, head_dim]"""
        angles = self.angles()
        angles = angles.repeat(1, 2) if style == "half" else angles.repeat_interleave(2, 1)
        return angles.sin().bfloat16(), angles.cos().bfloat16()


SHAPES = [
    Shape(4, 4096, 32, 8, 128),
    Shape(1, 8192, 64, 8, 128),
    Shape(8, 2048, 16, 16, 64),
    Shape(64, 1, 32, 8, 128),
]


def _turn(x: Tensor, sin: Tensor, cos: Tensor, style: str) -> Tensor:
    if style == "half":
        a, b = x.chunk(2, -1)
        partners = torch.cat([-b, a], -1)
    else:
        partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos[:, None] + partners * sin[:, None]


def _plain(shape: Shape, style: str) -> _Function:
    sin, cos = shape.tables(style)
    return lambda q, k: (_turn(q, sin, cos, style), _turn(k, sin, cos, style))


def plain_qkv(shape: Shape, style: str) -> _Function:
    sin, cos = shape.tables(style)
    counts = [shape.num_heads, shape.num_kv_heads, shape.num_kv_heads]

    def function(qkv: Tensor, q_norm: Tensor, k_norm: Tensor) -> tuple[Tensor, ...]:
        q, k, v = qkv.unflatten(-1, (-1, shape.head_dim)).split(counts, 2)
        q, k = (torch.rms_norm(x, w.shape, w, 1e-6) for x, w in ((q, q_norm), (k, k_norm)))
        return _turn(q, sin, cos, style), _turn(k, sin, cos, style), v.contiguous()

    return function


def _compiled(make: _Maker, shape: Shape, style: str) -> _Function:
    return compiled(make(shape, style))


def _liger(shape: Shape, style: str) -> _Function:
    from liger_kernel.ops.llama4_rope import LigerLlama4RopeFunction
    from liger_kernel.ops.rope import LigerRopeFunction

    if style == "interleaved":
        turns = torch.polar(torch.ones_like(shape.angles()), shape.angles()).to(torch.complex64)
        return lambda q, k: LigerLlama4RopeFunction.apply(q, k, turns)
    sin, cos = (table[None] for table in shape.tables(style))

    def function(q: Tensor, k: Tensor) -> list[Tensor]:
        rotated = LigerRopeFunction.apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        return [x.transpose(1, 2) for x in rotated]

    return function


def _ours_with_tables(shape: Shape, style: str) -> _Function:
    sin, cos = shape.tables(style)
    options = {"sin": sin, "cos": cos, "use_neox_rotary_style": style == "interleaved"}
    return lambda q, k: F.fused_rotary_position_embedding(q, k, **options)[:2]  # type: ignore[arg-type]


def _ours(shape: Shape, style: str) -> _Function:
    return partial(F.fused_rope, style=style)


def _ours_qkv(shape: Shape, style: str) -> _Function:
    return lambda qkv, q_norm, k_norm: F.fused_qkv_rope(
        qkv, shape.num_heads, shape.num_kv_heads, style=style, q_norm=q_norm, k_norm=k_norm
    )


def heads_for(shape: Shape) -> list[Tensor]:
    return [shape.random(count, shape.head_dim) for count in (shape.num_heads, shape.num_kv_heads)]


def _packed(shape: Shape) -> list[Tensor]:
    qkv = shape.random((shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim)
    return [qkv, *(1 + qkv.new_empty(shape.head_dim).normal_(std=0.1) for _ in range(2))]


def _contender(
    make: _Maker,
    make_inputs: Callable[[Shape], list[Tensor]],
    shape: Shape,
    style: str,
    direction: str,
) -> Run:
    inputs = make_inputs(shape)
    return run_of(make(shape, style), inputs, direction)


def row_for(table: str, shape: Shape, style: str, direction: str, ours: _Maker = _ours) -> Row:
    makers: dict[str, _Maker] = {
        OURS: ours,
        "Plain ops": _plain,
        "torch.compile": partial(_compiled, _plain),
        "Liger": _liger,
    }
    return Row(
        table,
        f"{shape}, {style}",
        {
            name: partial(_contender, make, heads_for, shape, style, direction)
            for name, make in makers.items()
        },
        tolerance=1e-2,
        traffic=2 * shape.bytes(shape.num_heads + shape.num_kv_heads),
    )


def rows() -> Iterator[Row]:
    directions = ["forward", "backward"]
    for op, ours in (("fused_rope", _ours), ("fused_rotary_position_embedding", _ours_with_tables)):
        for direction, style, shape in itertools.product(
            directions, ["half", "interleaved"], SHAPES
        ):
            yield row_for(f"`{op}`, {direction}", shape, style, direction, ours)

    makers: dict[str, _Maker] = {
        OURS: _ours_qkv,
        "Plain ops": plain_qkv,
        "torch.compile": partial(_compiled, plain_qkv),
    }
    for direction, shape in itertools.product(directions, SHAPES):
        normed = shape.num_heads + shape.num_kv_heads  # the backward pass reads these again
        yield Row(
            f"`fused_qkv_rope` with both norms, {direction}",
            f"{shape}, half",
            {
                name: partial(_contender, make, _packed, shape, "half", direction)
                for name, make in makers.items()
            },
            tolerance=1e-2,
            traffic=shape.bytes(
                2 * (normed + shape.num_kv_heads) + normed * (direction == "backward")
            ),
        )
