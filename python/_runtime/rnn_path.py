"""seqfuse.rnn_path()"""

from __future__ import annotations

from .. import _core

_DTYPES = ("float32", "float16", "bfloat16")


def rnn_path(
    cell: str,
    batch_size: int,
    hidden_size: int,
    *,
    dtype: str = "float32",
    precision: str = "tf32",
    proj_size: int = 0,
    gpu: int = 0,
) -> str:
    """Which path an "lstm" or a "gru" takes on GPU number `gpu`: "persistent" or "stepwise"."""
    if cell not in ("lstm", "gru"):
        raise ValueError(f"rnn_path: cell must be 'lstm' or 'gru', but is {cell!r}")
    name = str(dtype).rpartition(".")[2]  # a framework's dtype works too
    if name not in _DTYPES:
        raise ValueError(f"rnn_path: dtype must be one of {_DTYPES}, but is {dtype!r}")
    for argument, size in (("batch_size", batch_size), ("hidden_size", hidden_size)):
        if size < 1:
            raise ValueError(f"rnn_path: {argument} must be at least 1, but is {size}")
    if not 0 <= proj_size < hidden_size:
        raise ValueError(
            f"rnn_path: proj_size must be from 0 to hidden_size - 1, but is {proj_size}"
        )
    shape = batch_size, hidden_size
    persistent = _core.rnn_runs_persistently(gpu, cell == "lstm", *shape, name, precision)
    return "persistent" if persistent else "stepwise"
