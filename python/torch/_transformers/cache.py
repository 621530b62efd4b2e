"""One linear attention layer's states in a `Cache` of `transformers`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _host
from .functions import unknown_code

_MODULE = "transformers.cache_utils"


def why_not_convert() -> str | None:
    """A step writes to the cache's tensors, in place of these methods."""
    layer = getattr(sys.modules.get(_MODULE), "LinearAttentionLayer", None)
    for method in ("update_conv_state", "update_recurrent_state"):
        if reason := unknown_code(f"LinearAttentionLayer.{method}", getattr(layer, method, None)):
            return reason
    return None


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


class LayerCache:
    def __init__(self, cache: Any, index: int) -> None:
        self._cache, self._index, self._layer = cache, index, cache.layers[index]
        self.has_state: bool = self._layer.has_previous_state[0]
        self._records: bool = self._layer.record_past  # so that generation can roll back

    def can_step_in_place(self) -> bool:
        plain = not self._records and type(self._layer).__module__ == _MODULE
        return plain and self.has_state and not torch.is_grad_enabled()

    def start_step(self) -> tuple[Tensor, Tensor, Tensor]:
        """The convolution's pool, the recurrence's, and the sequences' rows in them.

        The cache has one more column of inputs than the convolution reads. That oldest one stays.
        """
        self._count(1)
        state = self._layer.recurrent_states[0]
        return self._layer.conv_states[0][..., 1:], state, _rows_of(state)

    def swap_conv_state(
        self, parts: Sequence[Tensor], width: int, lengths: Tensor | None = None
    ) -> Tensor | None:
        """Stores the convolution's last inputs, and returns the `width - 1` before the first.

        The parts are `[batch_size, seq_len, channels]`, and are joined along the channels. In
        packed rows, `lengths` are those of the last sequences, before which the inputs count as 0.
        """
        length = parts[0].shape[1]
        kept = length if self._records else min(length, width)
        last = joined([part[:, length - kept :] for part in parts], -1).mT
        if lengths is not None:
            ages = torch.arange(kept, 0, -1, device=last.device)
            last = last.masked_fill(ages > lengths[:, None, None], 0)
        inputs = self._cache.update_conv_state(last, self._index, conv_kernel_size=width)
        self._count(length - kept)
        if not self.has_state:
            return None
        before = inputs.shape[-1] - kept
        return torch.nn.functional.pad(inputs[..., :before], (width - 1 - before, 0))

    def advance(
        self, scan: Callable[[Sequence[Tensor], Tensor | None, bool], Any], tokens: Sequence[Tensor]
    ) -> Tensor:
        """Runs a recurrence from the cached state, and stores the states that the cache wants.

        `scan(tokens, state, is_step)` returns the output and the next state. `is_step` tells
        whether the original layer decodes that token on its own.
        """
        pieces, length, recorded = [tokens], tokens[0].shape[1], self._tokens_to_record()
        if singles := min(recorded, length - 1):
            sizes = [length - singles, *[1] * singles]
            pieces = list(zip(*(x.split(sizes, 1) for x in tokens), strict=True))
        starts_with_step = recorded >= length or (length == 1 and self.has_state)
        state, outputs, history = self._recurrent_state(), [], []
        for index, piece in enumerate(pieces):
            y, state = scan(piece, state, index > 0 or starts_with_step)
            outputs.append(y)
            history.append(state)
        self.store(history)
        return joined(outputs, 1)

    def _recurrent_state(self) -> Tensor | None:
        if not self.has_state:
            return None
        state: Tensor = self._layer.recurrent_states[0]
        return state.clone() if torch.is_grad_enabled() else state  # `store` overwrites it

    def _tokens_to_record(self) -> int:
        """For how many of the last tokens the cache wants the state before each."""
        return getattr(self._layer, "recurrent_states_to_keep", 0) if self._records else 0

    def store(self, states: list[Any]) -> None:
        recorded = states if self._tokens_to_record() else states[-1]
        self._cache.update_recurrent_state(recorded, self._index)

    def _count(self, tokens: int) -> None:
        if tokens and hasattr(self._layer, "cumulative_length_linear"):
            self._layer.cumulative_length_linear.add_(tokens)


def _rows_of(state: Tensor) -> Tensor:
    """A graph must own its tensors. An eager step saves the launch."""
    if torch.compiler.is_compiling() or type(state) is not Tensor or _host.is_capturing(state):
        return torch.arange(state.shape[0], device=state.device)
    return _shared_rows(state.shape[0], state.device)


@functools.lru_cache(maxsize=64)
def _shared_rows(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device="cpu").to(device)  # a blocking copy, so any stream may read
