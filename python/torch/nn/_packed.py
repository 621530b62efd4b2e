"""Runs the padded LSTM and GRU ops on a PackedSequence.

Padded as a whole, one long sequence would make every other one as costly. So time is cut into
spans, and each is padded only to the number of sequences that reach it. A span is one call of the
op, and hands its states to the next. Between layers the tokens are `[rows, size]`, span after span.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import functional

# One more call takes about as long as this many multiply-adds.
_CALL_COST_ON_CPU, _CALL_COST_ELSEWHERE = 2**24, 2**36
_LEAST_SAVING = 64  # tokens, since each call also passes over the weights
_MOST_PADDING = 2**23  # values of x and y, past which memory counts for more than time
_MEMORY_COST = 256  # multiply-adds that take as long as moving a gate's values


class Span(NamedTuple):
    steps: int
    batch_size: int
    lengths: Tensor | None  # None if it has no padding


def tokens_per_call(device: torch.device, input_size: int, hidden_size: int) -> int:
    """The padding that a cut must save to repay its call."""
    call = _CALL_COST_ON_CPU if device.type == "cpu" else _CALL_COST_ELSEWHERE
    width = input_size + hidden_size
    tokens = min(call // (4 * hidden_size * (width + _MEMORY_COST)), _MOST_PADDING // width)
    return max(tokens, _LEAST_SAVING)


def _cut(batch_sizes: Tensor, least_saving: int) -> list[Tensor]:
    """Cuts where that saves the most padding, and then each part again."""
    savings = (batch_sizes[0] - batch_sizes) * torch.arange(len(batch_sizes), 0, -1, device="cpu")
    step = int(savings.argmax())
    if savings[step] < least_saving:
        return [batch_sizes]
    return _cut(batch_sizes[:step], least_saving) + _cut(batch_sizes[step:], least_saving)


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


class Spans:
    """Stands in for `functional`. Sequences are in the packed order, the longest first."""

    def __init__(self, batch_sizes: Tensor, least_saving: int, device: torch.device) -> None:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=device.type == "cuda")

        self.spans: list[Span] = []
        gaps = []  # the padding after each step's tokens
        for sizes in _cut(batch_sizes, least_saving):
            batch_size, lengths = int(sizes[0]), None
            if sizes[-1] < batch_size:
                lengths = moved(len(sizes) - sizes.bincount().cumsum(0)[:-1])
            self.spans.append(Span(len(sizes), batch_size, lengths))
            gaps.append(batch_size - sizes)
        self._rows = [span.steps * span.batch_size for span in self.spans]
        self._places = None  # each token's row, unless there is no padding
        if any(span.lengths is not None for span in self.spans):
            after = _join(gaps)
            shifts = (after.cumsum(0) - after).repeat_interleave(batch_sizes)
            self._places = moved(torch.arange(len(shifts), device="cpu") + shifts)

    def pad(self, data: Tensor) -> Tensor:
        if self._places is None:
            return data
        return data.new_zeros(sum(self._rows), data.shape[1]).index_copy_(0, self._places, data)

    def unpad(self, rows: Tensor) -> Tensor:
        return rows if self._places is None else rows.index_select(0, self._places)

    def fused_gru(self, x: Tensor, **options: Any) -> list[Tensor]:
        return self._run(functional.fused_gru, ["initial_h"], x, **options)

    def fused_lstm(self, x: Tensor, **options: Any) -> list[Tensor]:
        return self._run(functional.fused_lstm, ["initial_h", "initial_c"], x, **options)

    def _run(
        self, op: Callable[..., Sequence[Any]], names: list[str], x: Tensor, **options: Any
    ) -> list[Tensor]:
        """Returns y as rows, the final states, and if asked the cells, padded as a whole."""
        given = {name: options.pop(name, None) for name in names}
        pieces = x.split(self._rows) if len(self.spans) > 1 else [x]
        calls = list(zip(self.spans, pieces, strict=True))
        order = -1 if options["reverse"] else 1
        states: list[Any] = [None] * len(names)
        results = []
        for span, piece in calls[::order]:
            for name, carried in zip(names, states, strict=True):
                options[name] = _state_for(span.batch_size, carried, given[name])
            options["sequence_length"] = span.lengths
            results.append(op(piece.unflatten(0, (span.steps, span.batch_size)), **options))
            states = [*results[-1][1 : 1 + len(names)]]
        results = results[::order]

        if not options["reverse"]:
            states = [self._finals([each[1 + i] for each in results]) for i in range(len(names))]
        outputs = [_join([each[0].flatten(0, 1) for each in results]), *states]
        if options.get("return_cells"):
            outputs.append(_join([self._widened(each[3]) for each in results]))
        return outputs

    def _finals(self, states: list[Tensor]) -> Tensor:
        """A sequence's state is that of the last span that it reaches."""
        ended = [
            each[span.batch_size :] for each, span in zip(states, self.spans[1:], strict=False)
        ]
        return _join([states[-1], *reversed(ended)])

    def _widened(self, cells: Tensor) -> Tensor:
        absent = self.spans[0].batch_size - cells.shape[1]
        return torch.nn.functional.pad(cells, (0, 0, 0, absent)) if absent else cells


def _state_for(batch_size: int, carried: Tensor | None, given: Tensor | None) -> Tensor | None:
    """Sequences go on from the span before. Those that start here take the caller's state."""
    if carried is None:
        return None if given is None else given[:batch_size]
    count = len(carried)
    if count >= batch_size:
        return carried[:batch_size]
    if given is None:
        return torch.nn.functional.pad(carried, (0, 0, 0, batch_size - count))
    return torch.cat([carried, given[count:batch_size]])
