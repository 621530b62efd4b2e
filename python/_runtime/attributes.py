"""Checks of an op's Python arguments, with errors that name the op and the argument."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

_INT64_LIMIT = 2**63


def wrong_type(op: str, name: str, expected: str, value: object) -> TypeError:
    came = "None" if value is None else f"of type {type(value).__name__}"
    return TypeError(f"{op}: {name} must be {expected}, but is {came}")


def needs_no_grad(op: str, in_place: bool) -> RuntimeError:
    call = "an update in place" if in_place else "a call with has_initial_state or snapshot_every"
    return RuntimeError(
        f"{op}: {call} has no gradient, but an input needs one. Call it under no_grad()"
    )


def has_no_memory(op: str, name: str) -> ValueError:
    return ValueError(f"{op}: {name} has no memory: it was freed, offloaded or never initialised")


def cannot_capture(op: str, name: str) -> ValueError:
    return ValueError(f"{op}: while a CUDA graph is captured, {name} must be a tensor on the GPU")


def is_int(value: object) -> bool:
    """True for a compiler's symbolic ints too, and false for bools."""
    if isinstance(value, (int, np.integer)):
        return not isinstance(value, bool)
    return type(value).__name__ == "SymInt"


def as_bool(op: str, name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if (is_int(value) or isinstance(value, np.bool_)) and value in (0, 1):
        return bool(value)
    raise wrong_type(op, name, "a bool", value)


def as_int(op: str, name: str, value: Any) -> int:
    if type(value) is not int:
        if not is_int(value):
            raise wrong_type(op, name, "an int", value)
        value = int(value) if isinstance(value, (int, np.integer)) else value
    if not -_INT64_LIMIT < value < _INT64_LIMIT:
        raise ValueError(f"{op}: {name} must fit in 64 bits, but is {value}")
    return value  # type: ignore[no-any-return]


def as_float(op: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    raise wrong_type(op, name, "a number", value)


def as_str(op: str, name: str, value: Any) -> str:
    if isinstance(value, str):
        return value if type(value) is str else str.__str__(value)
    raise wrong_type(op, name, "a str", value)


def _items(op: str, name: str, values: Any) -> Sequence[Any]:
    if isinstance(values, (tuple, list)):
        return values
    if not isinstance(values, np.ndarray):
        raise wrong_type(op, name, "a list, a tuple or a NumPy array", values)
    if values.ndim != 1:
        raise ValueError(f"{op}: {name} must have one axis, but its shape is {list(values.shape)}")
    return values.tolist()  # type: ignore[no-any-return]


def as_ints(op: str, name: str, values: Any) -> tuple[int, ...]:
    if type(values) is tuple and not values:
        return values
    return tuple([as_int(op, f"each item of {name}", item) for item in _items(op, name, values)])


def as_floats(op: str, name: str, values: Any) -> tuple[float, ...]:
    if type(values) is tuple and not values:
        return values
    items = _items(op, name, values)
    if set(map(type, items)) == {float}:
        return tuple(items)
    return tuple([as_float(op, f"each item of {name}", item) for item in items])
