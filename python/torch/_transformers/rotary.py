"""Attention layers keep their own code, and only call another function to rotate q and k."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import functional as F
from .functions import body_of, unknown_code, with_globals


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Any]:
    """q and k are `[batch_size, seq_len, num_heads, head_dim]`."""
    return F.fused_rotary_position_embedding(q, k, None, sin, cos, None, False)[:2]


def _rotate_text(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """`unsqueeze_dim` is the axis of the heads."""
    q, k = _rotate(q.transpose(unsqueeze_dim, 2), k.transpose(unsqueeze_dim, 2), cos, sin)
    return q.transpose(unsqueeze_dim, 2), k.transpose(unsqueeze_dim, 2)


def _rotate_interleaved(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """The pairs come interleaved, and leave with their first channels in the first half."""
    q, k = (x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in (q, k))
    return _rotate_text(q, k, cos, sin, unsqueeze_dim)


def _rotate_patches(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """A vision encoder has no batch axis."""
    q, k = _rotate(q.unsqueeze(0), k.unsqueeze(0), cos, sin)
    return q.squeeze(0), k.squeeze(0)


_ROTATIONS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "apply_rotary_pos_emb": _rotate_text,
    "apply_rotary_pos_emb_interleave": _rotate_interleaved,
    "apply_rotary_pos_emb_vision": _rotate_patches,
}


def rotations_of(forward: Any) -> list[str]:
    """The names of the rotary functions that it calls."""
    code = getattr(body_of(forward), "__code__", None)
    return [name for name in _ROTATIONS if code and name in code.co_names]


def fused_forward(forward: Any) -> Callable[..., Any]:
    return with_globals(body_of(forward), _ROTATIONS)


def why_not_convert(layer: Any) -> str | None:
    forward = type(layer).forward
    for name in rotations_of(forward):
        if reason := unknown_code(name, body_of(forward).__globals__.get(name)):
            return reason
    return None
