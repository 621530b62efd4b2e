"""The mixing layers in PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from ..._layers import gated_delta, mamba2, mamba3, parts, rwkv7
from ..._layers import mamba3_activation as activation
from ..._layers.toolkit import Toolkit
from .. import _host, functional
from ._mamba3_loading import RecordsActivation
from ._mixer_base import Factory, KeepsMarks, Module, ResetLinear

# An exported program may later be trained, or meet any batch size. PyTorch 2.6 cannot tell
# exporting from compiling.
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)

_KIT = Toolkit(
    functional,
    torch.nn.functional,
    _host.is_tensor,
    Factory,
    _host.upcast,
    lambda x, model: x.to(model.dtype),
    lambda x, widths: x.split(widths, -1),
    lambda x, heads: x.unflatten(2, heads),
    lambda x, matrix, bias: torch.nn.functional.linear(x, matrix.mT, bias.flatten()),
    lambda tensors: _is_exporting() or _host.expects_backward(tensors),
    _host.autocasts,
    lambda tensors: torch.cat(tensors, -1),
    lambda kept, x: x.where(kept.bool().unsqueeze(2), 0),
    lambda x, model: torch.arange(x.shape[1], dtype=model.dtype, device=x.device).unsqueeze(0),
    lambda x: x.device,
)


class OutputNorm(rwkv7.OutputNorm, Module):
    _kit = _KIT


class RMSNorm(mamba3.RMSNorm, Module):
    _kit = _KIT


class FusedNorm(mamba3.FusedNorm, Module):
    _kit = _KIT


class _Holder(torch.nn.Module):
    """The pickles of version 0.1 name this class for a norm."""


def _migrate(layer: Any, fresh: torch.nn.Module) -> None:
    """Gives a layer that version 0.1 pickled what a fresh one of its sizes has besides weights."""
    for name, blank in fresh.named_children():
        child = layer._modules[name]
        child.__class__ = type(blank)
        vars(child).update({**vars(blank), **vars(child)})
        if "reset_parameters" in vars(blank):
            vars(child)["reset_parameters"] = ResetLinear(child)
    vars(layer).update({**vars(fresh), **vars(layer)})


class RWKV7TimeMix(rwkv7.TimeMix, Module):
    __doc__ = rwkv7.TimeMix.__doc__
    _kit, _norm_type = _KIT, OutputNorm

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_inits" not in state:
            branches = {
                "decay_rank": "w1",
                "rate_rank": "a1",
                "value_rank": "v1",
                "gate_rank": "g1",
            }
            ranks = {k: getattr(self, v).shape[1] for k, v in branches.items() if hasattr(self, v)}
            sizes = self.hidden_size, self.head_dim, self.layer_id
            _migrate(self, RWKV7TimeMix(*sizes, None, **ranks, device="meta"))

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        state, prefix, *rest = arguments
        unused = [f"{prefix}v{index}" for index in range(3) if self.layer_id == 0]
        used = {key: value for key, value in state.items() if key not in unused}
        super()._load_from_state_dict(used, prefix, *rest, **options)


class RWKV7ChannelMix(rwkv7.ChannelMix, Module):
    __doc__ = rwkv7.ChannelMix.__doc__
    _kit = _KIT

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_inits" not in state:
            _migrate(self, RWKV7ChannelMix(self.hidden_size, self.key.out_features, device="meta"))


class Mamba3(mamba3.Block, KeepsMarks, RecordsActivation, Module):
    __doc__ = mamba3.Block.__doc__
    _kit, _norm_type, _fused_norm_type = _KIT, RMSNorm, FusedNorm

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_inits" not in state:
            expand = (self.nheads * self.headdim + 0.5) / self.d_model  # which is rounded down
            sizes = self.d_model, self.d_state, expand, self.headdim, self.ngroups
            fraction = (2 * self._widths[-1] + 0.5) / self.d_state
            options: dict[str, Any] = {
                "is_outproj_norm": self.is_outproj_norm,
                "A_activation": "softplus",
            }
            _migrate(self, Mamba3(*sizes, fraction, **options, device="meta"))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._start_activation()

    def _activation_for(self, x: torch.Tensor) -> dict[str, Any]:
        name = self.A_activation
        if name is None and not x.is_meta:
            raise activation.unknown("the weights came from a loader that brings no A_activation")
        return {"A_activation": name or activation.FRESH}


class ShortConvolution(parts.ShortConvolution, Module):
    _kit = _KIT


class GatedRMSNorm(parts.GatedRMSNorm, Module):
    _kit = _KIT


class ForgetGate(gated_delta.ForgetGate, KeepsMarks, Module):
    _kit = _KIT


class GatedDeltaNet(gated_delta.GatedDeltaNet, KeepsMarks, Module):
    __doc__ = gated_delta.GatedDeltaNet.__doc__
    _kit, _conv_type = _KIT, ShortConvolution
    _gated_norm_type, _norm_type = GatedRMSNorm, RMSNorm


class KimiDeltaAttention(gated_delta.KimiDeltaAttention, Module):
    __doc__ = gated_delta.KimiDeltaAttention.__doc__
    _kit, _conv_type = _KIT, ShortConvolution
    _gated_norm_type, _gate_type = GatedRMSNorm, ForgetGate


class Mamba2(mamba2.Block, KeepsMarks, Module):
    __doc__ = mamba2.Block.__doc__
    _kit, _conv_type, _gated_norm_type = _KIT, ShortConvolution, GatedRMSNorm
