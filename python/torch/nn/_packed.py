"""Runs the LSTM and GRU ops on a PackedSequence's tokens as they lie, with no padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _host
from ..functional import _ops
from ..functional.rnn import _gru_dtypes, _lstm_dtypes


class PackedOps:
    """Stands in for `functional`. Tokens are `[tokens, 1, size]`, and states are sorted."""

    def __init__(self, batch_sizes: Tensor) -> None:
        sizes, steps = batch_sizes.unique_consecutive(return_counts=True)
        self._packing = torch.stack([steps, sizes], 1).flatten().tolist()

    def fused_gru(self, x: Tensor, **options: Any) -> Sequence[Any]:
        (options["float32_h"],) = _gru_dtypes(x, options.get("initial_h"))
        return self._run(_ops.fused_gru, x, options)

    def fused_lstm(self, x: Tensor, **options: Any) -> Sequence[Any]:
        states = options.get("initial_h"), options.get("initial_c")
        options["float32_h"], options["float32_c"] = _lstm_dtypes(x, *states)
        return self._run(_ops.fused_lstm, x, options)

    def _run(
        self, op: Callable[..., Sequence[Any]], x: Tensor, options: dict[str, Any]
    ) -> Sequence[Any]:
        tensors = [value for value in (x, *options.values()) if isinstance(value, Tensor)]
        options["save"] = _host.expects_backward(tensors)
        options["precision"] = options["precision"] or _host.default_precision("rnn")
        return op(_host.autocast(x), **options, packing=self._packing)


def padded_cells(cells: Tensor, batch_sizes: Tensor) -> Tensor:
    """From `[tokens, layers, 1, size]` to `[seq_len, layers, batch_size, size]`."""
    packed = torch.nn.utils.rnn.PackedSequence(cells.squeeze(2), batch_sizes)
    return torch.nn.utils.rnn.pad_packed_sequence(packed)[0].transpose(1, 2)
