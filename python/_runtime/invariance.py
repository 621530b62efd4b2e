"""The switch that makes a sequence's results independent of its batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .. import _core


@contextlib.contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """Within this block, a sequence's results have the same bits whatever shares its batch.

    It holds for SeqFuse's kernels on every thread, also in compiled programs. A CUDA graph keeps
    the kernels that it was captured with. In JAX, wait for the results inside the block.
    """
    before = _core.set_batch_invariant(bool(enabled))
    try:
        yield
    finally:
        _core.set_batch_invariant(before)
