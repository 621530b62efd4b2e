"""Hands a call with serving arguments to the op's generated variant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def is_served(*arguments: object) -> bool:
    for argument in arguments:  # noqa: SIM110 (a generator would take as long as a small op)
        if argument is not None:
            return True
    return False


def prefill(
    ops: Any,
    op: str,
    tensors: Sequence[Any],
    attrs: Sequence[Any],
    state_indices: Any,
    has_initial_state: Any,
    snapshot_every: Any,
    *save_indices: Any,
) -> Any:
    """Returns the op's results and then its snapshots, which may be None.

    `ops` has the bindings, and `attrs` must ask for the final state.
    """
    every = 0 if snapshot_every is None else snapshot_every
    if snapshot_every is not None and ops.attributes.as_int(op, "snapshot_every", every) == 0:
        raise ValueError(f"{op}: snapshot_every must be a positive multiple of 64, but is 0")
    if state_indices is not None:
        variant = getattr(ops, f"{op}_pool_prefill")
        return variant(*tensors, has_initial_state, state_indices, *save_indices, *attrs, every)
    refuse_saves(op, *save_indices)
    return getattr(ops, f"{op}_prefill")(*tensors, has_initial_state, *attrs, every)


def refuse_saves(op: str, save_indices: Any = None) -> None:
    if save_indices is not None:
        raise ValueError(f"{op}: save_indices needs state_indices, but that is None")


def results(y: Any, state: Any, returns_state: bool, snapshots: Any) -> Any:
    """Those of a scan that always returns a pair, and any snapshots after it."""
    pair = y, state if returns_state else None
    return pair if snapshots is None else (*pair, snapshots)


def short_results(y: Any, state: Any, returns_state: bool, snapshots: Any) -> Any:
    """Those of a scan that leaves out what was not asked for."""
    others = [x for x in (state if returns_state else None, snapshots) if x is not None]
    return (y, *others) if others else y
