"""Skips the padding of an LSTM's or GRU's batch, by running its tokens as a packed batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Tensor = Any  # the framework's
Results = tuple[Tensor, list[Tensor], Tensor | None]  # y, the final states, and any cells

_LEAST_SHARE = 0.2  # of padding in a batch
# The multiply-adds that take as long as packing and unpacking, by whether x is on a GPU.
_COST = {False: 1 << 23, True: 1 << 32}


class RowOps(NamedTuple):
    """They work along the first axis, on indices in NumPy."""

    take: Callable[[Tensor, NDArray[np.int64]], Tensor]
    put: Callable[[Tensor, NDArray[np.int64], int], Tensor]  # into so many rows of zeros
    swap_leading: Callable[[Tensor], Tensor]  # swaps the first two of three axes
    concat: Callable[[list[Tensor], int], Tensor]


def repays_packing(lengths: NDArray[np.int64], shape: Sequence[int], work: int, gpu: bool) -> bool:
    """`shape` is batch_size and seq_len, and `work` a token's multiply-adds.

    Lengths that are wrong are left for the op to report.
    """
    batch_size, seq_len = shape
    if lengths.shape != (batch_size,) or lengths.dtype not in (np.int32, np.int64):
        return False
    if not lengths.any() or lengths.min() < 0 or lengths.max() > seq_len:
        return False
    padding = batch_size * seq_len - int(lengths.sum())
    return padding >= _LEAST_SHARE * batch_size * seq_len and padding * work >= _COST[gpu]


def run_packed(
    ops: RowOps,
    run: Callable[[Tensor, list[Tensor], list[int]], Results],
    x: Tensor,
    states: list[Tensor],
    lengths: NDArray[np.int64],
    time_major: bool,
) -> Results:
    """`run` takes the tokens as one row in x's layout, the states and the ops' `packing`."""
    outer, inner, input_size = x.shape
    order = np.argsort(-lengths, kind="stable")
    sizes = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]  # the sequences at each step
    times = np.repeat(np.arange(len(sizes)), sizes)
    sequences = order[np.arange(len(times)) - np.repeat(np.cumsum(sizes) - sizes, sizes)]
    rows = times * inner + sequences if time_major else sequences * inner + times
    stretches = np.stack(np.unique(sizes, return_counts=True)[::-1], 1)[::-1]

    tokens = ops.take(x.reshape([outer * inner, input_size]), rows)
    by_row = [ops.swap_leading(state) for state in states]
    y, finals, cells = run(
        tokens.reshape([-1, 1, input_size] if time_major else [1, -1, input_size]),
        [ops.swap_leading(ops.take(state, order[: sizes[0]])) for state in by_row],
        stretches.flatten().tolist(),
    )

    def padded(packed: Tensor) -> Tensor:
        width = packed.shape[-1]
        return ops.put(packed.reshape([-1, width]), rows, outer * inner).reshape(
            [outer, inner, width]
        )

    def unsorted(index: int, final: Tensor) -> Tensor:
        """An empty sequence keeps its initial state."""
        final = ops.swap_leading(final)
        if states and sizes[0] < len(lengths):
            final = ops.concat([final, ops.take(by_row[index], order[sizes[0] :])], 0)
        return ops.swap_leading(ops.put(final, order[: final.shape[0]], len(lengths)))

    finals = [unsorted(index, final) for index, final in enumerate(finals)]
    return padded(y), finals, None if cells is None else padded(cells)
