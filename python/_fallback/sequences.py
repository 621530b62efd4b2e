"""Runs a recurrence by tokens or chunks: over a batch, or over packed sequences."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Step, Tensor, Tensors
from .call import Call


class Packing:
    """Where the tokens of a packed batch belong. With bad bounds, its indices are still safe.

    The padding after the last bound is not `inside`. It counts on in the last sequence.
    """

    def __init__(self, call: Call, cu_seqlens: Tensor, seq_len: Any) -> None:
        def problem(bounds: NDArray[Any]) -> str | None:
            if bounds[0] != 0:
                return f"cu_seqlens must start at 0, but starts at {bounds[0]}"
            if (falls := np.flatnonzero(bounds[1:] < bounds[:-1])).size:
                fall = f"from {bounds[falls[0]]} to {bounds[falls[0] + 1]} at index {falls[0] + 1}"
                return f"cu_seqlens must not decrease, but falls {fall}"
            if bounds[-1] > int(seq_len):
                wanted = f"at or before seq_len = {int(seq_len)}"
                return f"cu_seqlens must end {wanted}, but ends at {bounds[-1]}"
            return None

        xp = call.xp
        if cu_seqlens.shape[0] == 1 and isinstance(seq_len, int) and seq_len > 0:
            wanted = "must hold a sequence for the tokens, but has only one bound"
            raise ValueError(f"{call.op}: cu_seqlens {wanted}")
        call.check(cu_seqlens, problem)
        within = xp.cast(call.arange(seq_len + 1), xp.dtype(cu_seqlens))
        ends = xp.concat([cu_seqlens[:1] != within[:1], cu_seqlens[-1:] > within[-1:]], 0)
        faults = call.count(xp.concat([ends, cu_seqlens[1:] < cu_seqlens[:-1]], 0)[None], 1)
        self.valid = faults == 0  # of shape [1]
        self.bounds = call.indices(cu_seqlens, self.valid)
        self.steps = call.arange(seq_len)
        self.inside = (self.steps < self.bounds[-1:]) | (faults != 0)  # by token
        begun = call.count(self.bounds[None, :-1] <= self.steps[:, None], 1)
        self.sequences = call.indices(begun - 1, self.valid)
        self.positions = self.steps - xp.take(self.bounds, self.sequences)


def rows_of(call: Call, x: Tensor, cu_seqlens: Tensor) -> Any:
    """The number of sequences."""
    return call.xp.shape(x)[0] if cu_seqlens is None else call.xp.shape(cu_seqlens)[0] - 1


def as_bools(call: Call, mask: Tensor) -> Tensor:
    return mask if mask is None or call.xp.dtype(mask) == "bool" else mask != 0


def kept_tokens(call: Call, mask: Tensor, cu_seqlens: Tensor, x: Tensor) -> Tensor:
    """Which tokens of `[batch_size, seq_len, ...]` are neither masked nor padding. None is all."""
    mask = as_bools(call, mask)
    if cu_seqlens is None:
        return mask
    inside = Packing(call, cu_seqlens, call.xp.shape(x)[1]).inside[None]
    return inside if mask is None else mask & inside


def scan(
    call: Call,
    step: Step,
    state: Tensors,
    tokens: Tensors,
    cu_seqlens: Tensor = None,
    kept: Tensor = None,
) -> tuple[Tensors, Tensors]:
    """Returns the final state and the outputs.

    Tokens and outputs start with `[batch_size, seq_len]`, and a state has a row for each sequence.
    Where `kept` is false a token is ignored and its outputs are 0. It must be false for padding.
    """
    xp = call.xp
    batch_size, seq_len = xp.shape(tokens[0])[:2]
    packing = None if cu_seqlens is None else Packing(call, cu_seqlens, seq_len)
    if tokens[0].shape[1] == 0:  # a token of zeros gives the outputs their shapes
        blank = tuple([xp.ops.sum(x, 1) for x in tokens])
        _, outputs = step(tuple([call.zeros(batch_size, *xp.shape(s)[1:]) for s in state]), blank)
        return state, tuple([call.zeros(batch_size, 0, *xp.shape(y)[1:]) for y in outputs])
    if kept is not None:
        step, tokens = _masked(call, step), (kept, *[call.where(kept, x) for x in tokens])
    if packing:
        step, tokens = _packed(call, step), (packing.sequences[None], *tokens)
    state, outputs = xp.scan(step, state, tuple([xp.swap(x, 0, 1) for x in tokens]))
    outputs = tuple([xp.swap(y, 0, 1) for y in outputs])
    if not packing:
        return state, outputs
    state, outputs = (
        tuple([call.nan_unless(packing.valid, x) for x in xs]) for xs in (state, outputs)
    )
    return state, outputs


def scan_chunks(
    call: Call, step: Step, state: Tensors, tokens: Tensors, cu_seqlens: Tensor, size: int
) -> tuple[Tensors, Tensors]:
    """As `scan`, for a step that takes and returns `[batch_size, chunk, ...]`.

    A chunk has at most `size` tokens, all of one sequence. It is filled up with zeros, which must
    leave the state alone, and which padding must hold too.
    """
    xp = call.xp
    batch_size, seq_len = xp.shape(tokens[0])[:2]
    count = 1 if cu_seqlens is None else rows_of(call, tokens[0], cu_seqlens)
    size = min(size, seq_len) if isinstance(seq_len, int) else size
    if size <= 1 or not isinstance(count, int) or count == 0:
        state, outputs = scan(call, step, state, tuple([x[:, :, None] for x in tokens]), cu_seqlens)
        return state, tuple([y[:, :, 0] for y in outputs])
    chunks = (seq_len + size - 1) // size + count - 1  # enough for any bounds

    def run(padded: list[Tensor], bounds: Tensor) -> tuple[Tensors, list[Tensor]]:
        split = [call.reshape(x, batch_size, chunks, size, *xp.shape(x)[2:]) for x in padded]
        final, outputs = scan(call, step, state, tuple(split), bounds)
        return final, [
            call.reshape(y, batch_size, chunks * size, *xp.shape(y)[3:]) for y in outputs
        ]

    if cu_seqlens is None:
        blanks = [call.zeros(batch_size, size, *xp.shape(x)[2:]) for x in tokens]
        padded = [xp.concat(list(pair), 1) for pair in zip(tokens, blanks, strict=True)]
        final, results = run([x[:, : chunks * size] for x in padded], None)
        return final, tuple([y[:, :seq_len] for y in results])

    packing = Packing(call, cu_seqlens, seq_len)
    lengths = packing.bounds[1:] - packing.bounds[:-1]
    counts = (lengths + size - 1) // size
    starts = xp.cast(xp.ops.cumsum(counts, 0), "int32") - counts
    bounds = xp.concat([starts, call.arange(chunks + 1)[-1:]], 0)
    slots = Packing(call, bounds * size, chunks * size)
    filled = slots.positions < xp.take(lengths, slots.sequences)
    sources = call.indices(xp.take(packing.bounds, slots.sequences) + slots.positions, filled)
    final, results = run([call.where(filled, xp.take(x[0], sources))[None] for x in tokens], bounds)
    places = xp.take(starts, packing.sequences) * size + packing.positions
    places = call.where(packing.inside, places)
    return tuple([call.nan_unless(packing.valid, s) for s in final]), tuple(
        [call.nan_unless(packing.valid, xp.take(y[0], places)[None]) for y in results]
    )


def _masked(call: Call, step: Step) -> Step:
    def masked(state: Tensors, token: Tensors) -> tuple[Tensors, Tensors]:
        after, outputs = step(state, token[1:])
        kept = [call.where(token[0], new, old) for new, old in zip(after, state, strict=True)]
        return tuple(kept), tuple([call.where(token[0], y) for y in outputs])

    return masked


def _packed(call: Call, step: Step) -> Step:
    def packed(states: Tensors, token: Tensors) -> tuple[Tensors, Tensors]:
        after, outputs = step(tuple([call.xp.take(s, token[0]) for s in states]), token[1:])
        own = call.arange(call.xp.shape(states[0])[0]) == token[0]
        kept = [call.where(own, new, old) for new, old in zip(after, states, strict=True)]
        return tuple(kept), outputs

    return packed
