"""The serving variants of every op, as calls of its plain function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._runtime.spec import Spec
from .._runtime.specs import SPECS
from .._runtime.tokens import time_axis
from .arrays import Tensor
from .call import Call
from .pools import PoolRows
from .sequences import Packing, as_bools

_Function = Callable[..., Sequence[Tensor]]


class _Layout:
    """Which of an op's inputs and results are states, and which hold tokens."""

    def __init__(self, pooled: Spec) -> None:
        plain = SPECS[pooled.public_name]
        self.results = [name for name in plain.outputs if name not in plain.intermediate]
        self.states = {  # the input for each such result
            plain.outputs[output]: plain.inputs[pool] for output, pool in pooled.overwritten.items()
        }
        first = next(iter(pooled.overwritten))
        batch = next(s for s in plain.splits if (axis := s.outputs[first]) and axis.plain == 0)
        self.tokens = [
            name
            for name, axis in zip(plain.inputs, batch.inputs, strict=True)
            if axis and name not in self.states.values()
        ]


_LAYOUTS = {spec.public_name: _Layout(spec) for spec in SPECS.values() if spec.overwritten}


def serve(call: Call, function: _Function, arguments: dict[str, Any]) -> list[Tensor]:
    """Returns the op's results, with the pools if it has any, and then its snapshots."""
    xp, layout = call.xp, _LAYOUTS[call.op]
    indices, saves = arguments.pop("state_indices", None), arguments.pop("save_indices", None)
    resumes = as_bools(call, arguments.pop("has_initial_state", None))
    every = arguments.pop("snapshot_every", None)
    given = {name: arguments[name] for name in layout.states.values()}
    rows = None
    if indices is not None:
        rows = PoolRows(call, xp.shape(next(iter(given.values())))[0], indices, saves)
    for name, state in given.items():
        if state is not None:
            state = rows.read(state) if rows else state
            arguments[name] = state if resumes is None else call.where(resumes, state)

    results = dict(zip(layout.results, function(call, **arguments), strict=True))
    finals = [results[name] for name in layout.states]
    snapshots = [] if every is None else [None] * len(finals)
    if every:
        snapshots = _states_on_the_way(call, function, arguments, finals, every, rows)
    if rows:
        if saves is not None and saves.shape[1] != 1:
            finals = _states_on_the_way(call, function, arguments, finals, 1, rows)
        results = {
            name: y if name in layout.states else _of_used(call, arguments, rows, name, y)
            for name, y in results.items()
        }
        for (name, pool), states in zip(layout.states.items(), finals, strict=True):
            results[name] = rows.write(given[pool], states)
    return [*results.values(), *snapshots]


def _of_used(call: Call, arguments: dict[str, Any], rows: PoolRows, name: str, y: Tensor) -> Tensor:
    """A result with 0 for the tokens of a skipped sequence, and NaN for those of a bad one."""
    if y is None:
        return None
    xp, used, valid = call.xp, rows.used, rows.valid
    if (cu_seqlens := arguments.get("cu_seqlens")) is not None:
        axis = time_axis(call.op, name, arguments)
        packing = Packing(call, cu_seqlens, xp.shape(y)[axis])
        used, valid = xp.take(used, packing.sequences), xp.take(valid, packing.sequences)
        valid = valid | ~packing.inside
        used, valid = [x[None] if axis == 1 else x[None, None] for x in (used, valid)]
    return call.nan_unless(valid, call.where(used, y))


def _states_on_the_way(
    call: Call,
    function: _Function,
    arguments: dict[str, Any],
    finals: list[Tensor],
    every: int,
    rows: PoolRows | None,
) -> list[Tensor]:
    """The state after each whole stretch of `every` tokens, sequence after sequence.

    Each stretch is run once more, from the one before it or from its sequence's initial state.
    """
    xp, layout = call.xp, _LAYOUTS[call.op]
    axes = {
        name: time_axis(call.op, name, arguments)
        for name in layout.tokens
        if arguments[name] is not None
    }
    shape = xp.shape(arguments[layout.tokens[0]])
    batch_size, seq_len = shape[0], shape[axes[layout.tokens[0]]]
    if not isinstance(seq_len, int):
        raise ValueError("SeqFuse's fallback needs a graph in which seq_len is known")
    count = seq_len // every
    if count == 0:
        return [call.zeros(0, *xp.shape(state)[1:]) for state in finals]

    cu_seqlens = arguments.get("cu_seqlens")
    packing = Packing(call, call.arange(2) * seq_len if cu_seqlens is None else cu_seqlens, seq_len)
    ends = packing.inside & ((packing.positions + 1) % every == 0)
    ended = xp.cast(xp.ops.cumsum(xp.cast(ends, "int32"), 0), "int32")
    lasts = call.count(ended[None] <= call.arange(count)[:, None], 1)  # by stretch
    exists = lasts < seq_len
    firsts = call.indices(lasts + 1 - every, exists)

    initial = [
        xp.ops.zeros_like(final) + (0 if arguments[name] is None else arguments[name])
        for name, final in zip(layout.states.values(), finals, strict=True)
    ]
    stretch = {**arguments} if cu_seqlens is None else {**arguments, "cu_seqlens": None}
    found: list[list[Tensor]] = []
    states = [xp.take(state, call.arange(batch_size)) for state in initial]
    for index in range(count):
        first, kept = firsts[index : index + 1], exists[index : index + 1]
        owners = xp.take(packing.sequences, first) + call.arange(batch_size)
        begins = xp.take(packing.positions, first) == 0
        for name, own, before in zip(layout.states.values(), initial, states, strict=True):
            stretch[name] = call.where(begins, xp.take(own, owners), before)
        for name, axis in axes.items():
            by_time = xp.take(xp.swap(arguments[name], 0, axis), first + call.arange(every))
            stretch[name] = xp.swap(by_time, 0, axis)
        results = dict(zip(layout.results, function(call, **stretch), strict=True))
        states = [results[name] for name in layout.states]
        kept = kept & xp.take(rows.used, owners) if rows else kept
        found.append([call.nan_unless(packing.valid, call.where(kept, x)) for x in states])
    return [
        call.reshape(xp.ops.stack(list(each), 1), batch_size * count, *xp.shape(each[0])[1:])
        for each in zip(*found, strict=True)
    ]
