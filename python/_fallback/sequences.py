"""Runs a recurrence by tokens or chunks: over a batch, over packed sequences, or on a pool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Step, Tensor, Tensors
from .call import Call


class Packing:
    """Where the tokens of a packed batch belong. With bad bounds, its indices are still safe."""

    def __init__(self, call: Call, cu_seqlens: Tensor, seq_len: Any) -> None:
        def problem(bounds: NDArray[Any]) -> str | None:
            if bounds[0] != 0:
                return f"cu_seqlens must start at 0, but starts at {bounds[0]}"
            if bounds[-1] != int(seq_len):
                return f"cu_seqlens must end at seq_len = {int(seq_len)}, but ends at {bounds[-1]}"
            if (falls := np.flatnonzero(bounds[1:] < bounds[:-1])).size:
                return f"cu_seqlens must not decrease, but falls at index {falls[0] + 1}"
            return None

        xp = call.xp
        call.check(cu_seqlens, problem)
        within = xp.cast(call.arange(seq_len + 1), xp.dtype(cu_seqlens))
        ends = xp.concat([cu_seqlens[:1] != within[:1], cu_seqlens[-1:] != within[-1:]], 0)
        faults = call.count(xp.concat([ends, cu_seqlens[1:] < cu_seqlens[:-1]], 0)[None], 1)
        self.valid = faults == 0  # of shape [1]
        self.bounds = call.indices(cu_seqlens, self.valid)
        self.steps = call.arange(seq_len)
        begun = call.count(self.bounds[None] <= self.steps[:, None], 1)
        self.sequences = call.indices(begun - 1, self.valid)  # by token
        self.positions = self.steps - xp.take(self.bounds, self.sequences)


def rows_of(call: Call, x: Tensor, cu_seqlens: Tensor) -> Any:
    """The number of sequences."""
    return call.xp.shape(x)[0] if cu_seqlens is None else call.xp.shape(cu_seqlens)[0] - 1


def as_bools(call: Call, mask: Tensor) -> Tensor:
    return mask if mask is None or call.xp.dtype(mask) == "bool" else mask != 0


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
    Where `kept` is false a token is ignored and its outputs are 0.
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
        if state[0].shape[0] == 0:  # the bounds are bad, and there is no state to run on
            state = tuple([call.zeros(1, *xp.shape(s)[1:]) for s in state])
            final, outputs = scan(call, step, state, tokens)
            return tuple([s[:0] for s in final]), tuple(
                [call.nan_unless(packing.valid, y) for y in outputs]
            )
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
    leave the state alone.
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


def on_pools(
    call: Call, step: Callable[..., Sequence[Tensor]], arguments: dict[str, Any], names: list[str]
) -> Tensors:
    """Runs a step on the chosen rows of the arguments with these names. Returns y and the pools."""

    def repeats(values: NDArray[Any]) -> str | None:
        rows, counts = np.unique(values[values >= 0], return_counts=True)
        twice = rows[counts > 1]
        return (
            f"state_indices must not repeat a row, but has {twice[0]} twice" if twice.size else None
        )

    xp, state_indices = call.xp, arguments.pop("state_indices")
    pools = [arguments[name] for name in names]
    size, batch_size = xp.shape(pools[0])[0], xp.shape(state_indices)[0]
    rule = "state_indices must be -1, or at least 0 and below pool_size = {end}"
    valid = call.check_range(state_indices, -1, size, rule)
    call.check(state_indices, repeats)
    used = valid & (state_indices >= 0)
    rows = call.indices(state_indices, used)
    padded = [
        xp.concat([pool, call.zeros(1, *xp.shape(pool)[1:])], 0) if size == 0 else pool
        for pool in pools
    ]
    chosen = {name: xp.take(pool, rows) for name, pool in zip(names, padded, strict=True)}
    y, *after = step(call, **{**arguments, **chosen})
    alike = (rows[:, None] == rows[None]) & used[:, None] & used[None]
    y = call.nan_unless(valid & (call.count(alike, 1) < 2), call.where(used, y))
    if state_indices.shape[0] == 0:
        return y, *pools
    chooses = (call.arange(size)[:, None] == rows[None]) & used[None]  # by row, then by token
    sources = xp.cast(
        xp.ops.sum(xp.cast(chooses, "int32") * call.arange(batch_size)[None], 1), "int32"
    )
    changed = call.count(chooses, 1) == 1
    sources = call.where(changed, sources)
    pairs = zip(after, pools, strict=True)
    return y, *[call.where(changed, xp.take(new, sources), pool) for new, pool in pairs]
