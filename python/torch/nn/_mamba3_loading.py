"""Keeps Mamba-3's A_activation with the weights, and notices loaders that bring other weights.

Two loaders bypass the record in a state dict's metadata. accelerate puts new parameters straight
into `_parameters`. `torch.distributed.checkpoint` fills the layer's own state dict, which then
holds the checkpoint's weights under the layer's record.
"""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch.nn import Parameter

from ..._layers import mamba3_activation as activation

_SENTINEL = "dt_bias"  # every loader brings it, and it is small


class RecordsActivation(torch.nn.Module):
    _stated_activation: str | None
    _recorded: str | None = None
    _known: dict[str, Any]  # the layer's own parameters, of which `_recorded` speaks
    _exported: tuple[torch.Tensor, int] | None = None  # in the last state dict, and its version
    _expects_load = False  # accelerate has asked for the keys, as it does before it loads

    def _start_activation(self) -> None:
        """A layer on the meta device has no weights yet, and a loader may bring either kind."""
        self._record_activation(None if self.dt_bias.is_meta else activation.FRESH)

    def _record_activation(self, name: str | None) -> None:
        self._recorded, self._expects_load = name, False
        for key, parameter in self._parameters.items():
            self._know(key, parameter)

    def _know(self, key: str, parameter: torch.Tensor | None) -> None:
        known = vars(self).setdefault("_known", {})
        if key not in known or (parameter is not None and not parameter.is_meta):
            known[key] = parameter

    def _weights_activation(self) -> str | None:
        if self._recorded and self._parameters.get(_SENTINEL) is not self._known[_SENTINEL]:
            return None if self._has_other_weights() else self._recorded
        return self._recorded

    # PyTorch 2.11 can trace this as a method, but not as a function that takes the layer.
    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _has_other_weights(self) -> bool:
        """Offloading replaces the parameters too, but keeps their values.

        `functional_call` only lends the layer some, and FSDP's views are no `Parameter`.
        """
        pairs: dict[str, Any] = {
            key: (new, old)
            for key, new in self._parameters.items()
            if new is not (old := self._known.get(key))
            if all(type(each) is Parameter and not each.is_meta for each in (new, old))
        }
        if not pairs or _is_called_from("torch.nn.utils.stateless"):
            return False
        if self._expects_load or not all(
            torch.equal(new, old.to(new)) for new, old in pairs.values()
        ):
            return True
        self._known.update({key: new for key, (new, _) in pairs.items()})
        return False

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        super().register_parameter(name, param)
        self._know(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        """Without this method, `fully_shard` would write to `_parameters` as a loader does."""
        super().__setattr__(name, value)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        name = self._weights_activation()
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self._record_activation(name)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._expects_load |= _is_called_from("accelerate.utils.modeling.load_checkpoint_in_model")
        name = self._stated_activation
        if name is None and not _is_called_from("torch.distributed.checkpoint"):
            name, sentinel = self._weights_activation(), destination.get(prefix + _SENTINEL)
            if sentinel is not None and not keep_vars and not sentinel.is_inference():
                # `data` has a version counter of its own, which training does not advance.
                sentinel = destination[prefix + _SENTINEL] = sentinel.data
                self._exported = sentinel, _version(sentinel)
        if name and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["A_activation"] = name

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        state, prefix, metadata, *rest = arguments
        state, recorded = dict(state), metadata.get("A_activation")
        index = state.pop(prefix + activation.INDEX_KEY, None)  # as Paddle saves it
        if index is not None:
            recorded = activation.of_index(index.flatten().tolist(), prefix)
        elif self._was_filled(state.get(prefix + _SENTINEL)):
            recorded = self._recorded = None
        name = None
        # A checkpoint of other layers, or of an adapter alone, has nothing to say.
        if any(prefix + key in state for key in (*self._parameters, "in_proj.weight")):
            name = activation.agreed(self._stated_activation, recorded, prefix)
        errors = rest[-1]
        before = len(errors)
        super()._load_from_state_dict(state, prefix, metadata, *rest, **options)
        if name and len(errors) == before:
            self._record_activation(name)

    def _was_filled(self, sentinel: torch.Tensor | None) -> bool:
        """Whether this comes from the layer's own state dict, which has been written to since."""
        if self._exported is None or sentinel is not self._exported[0]:
            return False
        return _version(sentinel) != self._exported[1]


def _version(tensor: torch.Tensor) -> int:
    """A loader fills the local part of a DTensor."""
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return 0 if local.is_inference() else local._version


def _is_called_from(caller: str) -> bool:
    """`caller` is the full name of a package or of a function."""
    return any(
        f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(caller)
        for frame, _ in traceback.walk_stack(None)
    )
