"""Reads and writes the rows of a pool of states."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Tensor
from .call import Call

_RANGE = " must be -1, or at least 0 and below pool_size = {end}"


class PoolRows:
    """The rows of one call. A sequence whose indices are bad writes nothing."""

    def __init__(self, call: Call, size: Any, sources: Tensor, saves: Tensor) -> None:
        xp, name = call.xp, "state_indices" if saves is None else "save_indices"
        self._call, self._size = call, size
        in_range = call.check_range(sources, -1, size, "state_indices" + _RANGE)
        used = in_range & (sources >= 0)
        # The rows to write, as `[num_sequences, writes]`. A skipped sequence's are ignored.
        targets = call.where(used, (sources[:, None] if saves is None else saves) + 1) - 1
        fits = call.check_range(targets, -1, size, name + _RANGE)
        call.check(targets, lambda written: _conflict(name, xp.read(sources), written))

        self._sources = call.indices(sources, used)
        count, writes = xp.shape(targets)
        self._targets = call.reshape(call.indices(targets + 1, fits) - 1, count * writes)
        written = self._targets >= 0
        repeats = call.count(self._targets[:, None] == self._targets[None], 1) > 1
        reads = (self._targets[:, None] == self._sources[None]) & used[None]
        others = call.arange(count)[:, None, None] != call.arange(count)[None, None]
        clashes = call.count(call.reshape(reads, count, writes, count) & others, 1)
        faults = call.count(call.reshape(written & repeats, count, writes), 1)
        faults = faults + call.count(clashes > 0, 0) + call.count(clashes > 0, 1)
        self.valid = in_range & (faults == 0) & (call.count(fits, 1) == writes)
        self.used = used & self.valid
        kept = call.where(self.used, call.reshape(self._targets + 1, count, writes))
        self._targets = call.reshape(kept - 1, count * writes)

    def read(self, pool: Tensor) -> Tensor:
        """A row for each sequence, which means nothing unless it is `used`."""
        call, xp = self._call, self._call.xp
        rows = call.zeros(1, *xp.shape(pool)[1:]) if pool.shape[0] == 0 else pool
        return xp.take(rows, self._sources)

    def write(self, pool: Tensor, states: Tensor) -> Tensor:
        """The new pool. `states` has a row for each sequence, or with saves for each token."""
        call, xp = self._call, self._call.xp
        if self._targets.shape[0] == 0:
            return pool
        chooses = call.arange(self._size)[:, None] == self._targets[None]
        places = xp.cast(chooses, "int32") * call.arange(xp.shape(self._targets)[0])[None]
        new = xp.take(states, xp.cast(xp.ops.sum(places, 1), "int32"))
        return call.where(call.count(chooses, 1) > 0, new, pool)


def _conflict(name: str, sources: NDArray[Any] | None, targets: NDArray[Any]) -> str | None:
    rows, counts = np.unique(targets[targets >= 0], return_counts=True)
    if (twice := rows[counts > 1]).size:
        return f"{name} must not repeat a row, but has {twice[0]} twice"
    for sequence, row in enumerate(() if sources is None else sources):
        if row in rows and row not in targets[sequence]:
            return f"{name} must not name a row that another sequence starts from, but has {row}"
    return None
