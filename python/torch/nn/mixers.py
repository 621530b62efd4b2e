"""The RWKV-7 and Mamba-3 layers in PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from ..._layers import mamba3, rwkv7
from ..._layers import mamba3_activation as activation
from ..._layers.toolkit import Toolkit
from .. import _host, functional
from ._mixer_base import Factory, Module

_KIT = Toolkit(
    functional,
    torch.nn.functional,
    _host.is_tensor,
    Factory,
    _host.widened,
    lambda x, model: x.to(model.dtype),
    lambda x, widths: x.split(widths, -1),
    lambda x, heads: x.unflatten(2, heads),
    lambda x: x.mT,
)


class OutputNorm(rwkv7.OutputNorm, Module):
    _kit = _KIT


class RMSNorm(mamba3.RMSNorm, Module):
    _kit = _KIT


class RWKV7TimeMix(rwkv7.TimeMix, Module):
    __doc__ = rwkv7.TimeMix.__doc__
    _kit, _norm_type = _KIT, OutputNorm

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        state, prefix, *rest = arguments
        unused = [f"{prefix}v{index}" for index in range(3) if self.layer_id == 0]
        used = {key: value for key, value in state.items() if key not in unused}
        super()._load_from_state_dict(used, prefix, *rest, **options)


class RWKV7ChannelMix(rwkv7.ChannelMix, Module):
    __doc__ = rwkv7.ChannelMix.__doc__
    _kit = _KIT


class Mamba3(mamba3.Block, Module):
    __doc__ = mamba3.Block.__doc__
    _kit, _norm_type = _KIT, RMSNorm
    _recorded: str | None = None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._start_activation()

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark_no_weight_decay()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self._mark_no_weight_decay()
        return self

    def _start_activation(self) -> None:
        """A layer on the meta device has no weights yet, and a loader may bring either kind."""
        self._recorded = None if self.dt_bias.is_meta else activation.FRESH

    def _record_activation(self, name: str) -> None:
        self._recorded = name

    def _weights_activation(self) -> str | None:
        return self._recorded

    def _activated(self, x: torch.Tensor) -> Any:
        name = self.A_activation
        if name is None and not x.is_meta:
            raise activation.unknown(
                "the weights came from neither reset_parameters nor load_state_dict, so their "
                "A_activation is unknown"
            )
        return activation.apply(self._kit, name or activation.FRESH, x)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.A_activation and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["A_activation"] = self.A_activation

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        state, prefix, metadata, *rest = arguments
        state, recorded = dict(state), metadata.get("A_activation")
        if (
            index := state.pop(prefix + activation.INDEX_KEY, None)
        ) is not None:  # as Paddle saves it
            recorded = activation.of_index(index.flatten().tolist(), prefix)
        name = None
        # A checkpoint of other layers, or of an adapter alone, has nothing to say.
        if any(prefix + key in state for key in (*self._parameters, "in_proj.weight")):
            name = activation.agreed(self._stated_activation, recorded, prefix)
        errors = rest[-1]
        before = len(errors)
        super()._load_from_state_dict(state, prefix, metadata, *rest, **options)
        if name and len(errors) == before:
            self._record_activation(name)
        self._mark_no_weight_decay()
