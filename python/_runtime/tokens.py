"""Where the tensors that hold tokens have their axis of seq_len."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_TIME_LAST = ("adt", "dt", "trap", "factor", "gamma", "dfactor", "dgamma_diag", "ddt", "dtrap")


def time_axis(op: str, name: str, attributes: Mapping[str, Any]) -> int:
    if name in ("mask", "save_indices"):
        return 1
    if attributes.get("time_major"):
        return 0
    time_last = name in _TIME_LAST and "mamba2" not in op  # whose dt has its heads last
    return 2 if time_last or attributes.get("head_first") else 1
