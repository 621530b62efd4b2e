"""Reads an op's `sharding` field: the dimensions along which its work can be split."""

from __future__ import annotations

import re

from .entry import Entry
from .spec import Axis

_AXIS = re.compile(r"(?:(-?\d+) if (\w+) else )?(-?\d+)")


def read_splits(
    entry: Entry, inputs: list[str], outputs: list[str], flags: list[str]
) -> tuple[dict[str, Axis], ...]:
    dimensions = dict(entry.raw("sharding"))
    broadcasts = entry.split("sharding.broadcasts", dimensions.pop("broadcasts", ""), inputs)
    splits = []
    for dimension, groups in dimensions.items():
        field = f"sharding.{dimension}"
        if not isinstance(groups, dict):
            raise entry.error(field, f"must map axes to tensors, but is {groups!r}")
        split: dict[str, Axis] = {}
        for text, names in groups.items():
            match = _AXIS.fullmatch(" ".join(str(text).split()))
            if not match:
                raise entry.error(field, f"'{text}' is no axis, like '0' or '1 if flag else 0'")
            flag = entry.split(field, match[2], flags)[0] if match[2] else ""
            for name in entry.split(field, names, [*inputs, *outputs]):
                if name in split:
                    raise entry.error(field, f"{name} has two axes")
                split[name] = Axis(int(match[3]), flag, int(match[1] or 0), name in broadcasts)
        if lacking := [name for name in outputs if name not in split]:
            raise entry.error(field, f"must give every output an axis, but lacks {lacking[0]}")
        if not any(name in split and name not in broadcasts for name in inputs):
            raise entry.error(field, "must give an axis to an input that does not broadcast")
        splits.append(split)
    return tuple(splits)
