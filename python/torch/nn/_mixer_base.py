"""How the mixing layers make and reset their parameters in PyTorch."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ..._layers.toolkit import Constant, Init, Orthogonal, Uniform

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _values(init: Init, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(init, Constant):
        return torch.full(init.shape, init.value, device=device, dtype=dtype)
    if isinstance(init, Uniform | Orthogonal):
        wide = torch.promote_types(dtype, torch.float32)  # QR has no half form
        values = torch.empty(init.shape, device=device, dtype=wide)
        if isinstance(init, Uniform):
            return values.uniform_(-init.bound, init.bound).to(dtype)
        return torch.nn.init.orthogonal_(values, init.gain).to(dtype)
    return torch.tensor(init, device=device, dtype=dtype)


def _fill(parameter: Any, init: Init) -> None:
    if parameter.is_meta:
        return
    values = _values(init, parameter.device, parameter.dtype)
    if hasattr(parameter, "device_mesh"):  # a DTensor: each rank takes its part of one draw
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, parameter.device_mesh, parameter.placements)
    with torch.no_grad():
        parameter.copy_(values)


def _reset(module: torch.nn.Module) -> None:
    for name, init in vars(module).get("_inits", {}).items():
        _fill(getattr(module, name), init)


class Module(torch.nn.Module):
    def reset_parameters(self) -> None:
        """Gives the parameters their first values, those of the layer's own submodules too."""
        for module in self.modules():
            _reset(module)


class KeepsMarks(torch.nn.Module):
    """Marks the parameters without weight decay again, wherever PyTorch replaces them."""

    _mark_no_weight_decay: Any

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark_no_weight_decay()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self._mark_no_weight_decay()
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._mark_no_weight_decay()


class ResetLinear:
    """The `reset_parameters` of one Linear. A subclass would not do: quantisers match exact types.

    A strong reference would be a cycle, which keeps a deleted model's weights in memory.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        self._linear: Any = weakref.ref(linear)

    def __call__(self) -> None:
        _reset(self._linear())

    def __reduce__(self) -> tuple[Any, ...]:
        return ResetLinear, (self._linear(),)


class Factory:
    def __init__(self, layer: str, device: Any, dtype: Any) -> None:
        if dtype is not None and dtype not in _DTYPES:
            wanted = "torch.float16, bfloat16, float32 or float64"
            raise TypeError(f"{layer}: dtype must be {wanted}, but is {dtype!r}")
        try:
            self._device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{layer}: device must name a device, but is {device!r}") from error
        self._dtype = dtype

    def add(self, layer: Any, **inits: Init) -> None:
        vars(layer).setdefault("_inits", {}).update(inits)
        for name, init in inits.items():
            empty = torch.empty(init.shape, device=self._device, dtype=self._dtype)
            layer.register_parameter(name, torch.nn.Parameter(empty))
            _fill(getattr(layer, name), init)  # accelerate may have moved it to the meta device

    def linear(self, init: Init, bias: Init | None = None) -> torch.nn.Linear:
        linear = torch.nn.Linear(init.shape[1], init.shape[0], bias=False, device="meta")
        self.add(linear, weight=init)
        if bias is not None:
            self.add(linear, bias=bias)
        vars(linear)["reset_parameters"] = ResetLinear(linear)
        return linear

    def zeros(self, shape: list[int]) -> torch.Tensor:
        return torch.zeros(shape, device=self._device, dtype=self._dtype)
