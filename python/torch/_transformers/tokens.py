"""How `transformers` tells a layer about padding and packed sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .cache import LayerCache


def without_padding(x: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Padding is read as zeros, which is not the ops' `mask`: a state still decays over it."""
    return x if attention_mask is None else (x * attention_mask[:, :, None]).to(x.dtype)


def packing(kwargs: dict[str, Any], states: LayerCache | None) -> Tensor | None:
    """The sequences' bounds, along the batch's rows laid end to end."""
    cu_seqlens: Tensor | None = kwargs.get("cu_seq_lens_q", kwargs.get("cu_seqlens"))
    if cu_seqlens is None and kwargs.get("seq_idx") is not None:
        cu_seqlens = _bounds_of(kwargs["seq_idx"])
    if cu_seqlens is not None and states is not None and states.has_state:
        raise ValueError("seqfuse.convert: packed sequences need an empty cache, or none")
    return cu_seqlens


def _bounds_of(seq_idx: Tensor) -> Tensor:
    """A sequence starts with each row, and wherever the index changes."""
    pad = torch.nn.functional.pad
    starts = pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True)
    inner = starts.flatten()[1:].nonzero()[:, 0] + 1
    return pad(pad(inner, (1, 0)), (0, 1), value=seq_idx.numel())
