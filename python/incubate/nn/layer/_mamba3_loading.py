"""Checks Mamba-3's A_activation while Paddle loads a checkpoint.

A parent's `set_state_dict` does not call its sublayers'. It collects their tensors, and calls
`set_value` in order on those that the checkpoint has. So the layer hands it proxies: the record
first, and then the weights, of which the first to arrive finds whether a record came.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from ...._layers import mamba3_activation as activation
from ...._paddle.host import Tensor


class _Proxy(EagerParamBase):  # type: ignore[misc]
    """A tensor's name and memory, with another `set_value`."""

    def __init__(self, tensor: Tensor, on_set: Callable[[Any], None]) -> None:
        super().__init__(list(tensor.shape), tensor.dtype, name=tensor.name)
        if tensor._is_initialized():
            tensor._share_underline_tensor_to(self)
        self._on_set = on_set

    def set_value(self, value: Any) -> None:
        self._on_set(value)


class CheckedLoad:
    """One load of one layer. `adopt` hears the activation once a weight has been set."""

    def __init__(self, stated: str | None, adopt: Callable[[str], None], prefix: str) -> None:
        self._stated, self._adopt, self._prefix = stated, adopt, prefix
        self._recorded: str | None = None

    def watch(self, tensors: dict[str, Tensor], weights: Iterable[str]) -> None:
        """Puts proxies in the place of the record and of these weights."""
        key = self._prefix + activation.INDEX_KEY
        tensors[key] = _Proxy(tensors[key], self._set_record)
        for key in tensors.keys() & {self._prefix + name for name in weights}:
            tensors[key] = _Proxy(tensors[key], partial(self._set_weight, tensors[key]))

    def _set_record(self, value: Any) -> None:
        values = paddle.to_tensor(value).cast("float32").tolist()
        recorded = activation.of_index(values, self._prefix)
        self._recorded = activation.agreed(self._stated, recorded, self._prefix)

    def _set_weight(self, weight: Tensor, value: Any) -> None:
        name = activation.agreed(self._stated, self._recorded, self._prefix)
        weight.set_value(value)
        self._adopt(name)
