"""The mixing layers in Paddle."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import paddle

from ...._layers import gated_delta, mamba2, mamba3, parts, rwkv7, rwkv7_gates
from ...._layers import mamba3_activation as activation
from ...._layers.toolkit import Toolkit
from ...._paddle import host
from ...._paddle.arrays import device_of
from ...._paddle.host import Tensor
from .. import functional
from ._mamba3_loading import CheckedLoad
from ._mixer_base import Factory, Layer


@host.public  # Paddle 2.6's default tracer cannot follow a dtype's name
def _upcast(x: Tensor) -> Tensor:
    return host.upcast(x)


def _cast_like(x: Tensor, model: Tensor) -> Tensor:
    return x.cast(model.dtype)


def _split(x: Tensor, widths: list[int]) -> Tensor:
    return x.split(widths, -1)


@host.public
def _split_heads(x: Tensor, heads: list[int]) -> Tensor:
    """`unflatten` fails if two sizes are unknown. Here each becomes 0, which keeps x's."""
    return x.reshape([*(max(size, 0) for size in x.shape[:2]), *heads])


def _affine(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    return paddle.nn.functional.linear(x, matrix, bias.flatten())


def _concat(tensors: list[Tensor]) -> Tensor:
    return paddle.concat(tensors, -1)


@host.public
def _keep(kept: Tensor, x: Tensor) -> Tensor:
    with host.without_autocast():
        wide = host.upcast(x) if device_of(x) == "cpu" else x  # which lacks the half forms
        y = paddle.where(kept.cast("bool").unsqueeze(2), wide, paddle.zeros_like(wide))
        return y if wide is x else y.cast(x.dtype)


@host.public
def _steps(x: Tensor, model: Tensor) -> Tensor:
    seq_len = x.shape[1] if x.shape[1] >= 0 else paddle.shape(x)[1]
    return paddle.arange(seq_len).cast(model.dtype).unsqueeze(0)


def _place_of(x: Tensor) -> Any:
    return x.place


_KIT = Toolkit(
    functional,
    paddle.nn.functional,
    host.is_tensor,
    Factory,
    _upcast,
    _cast_like,
    _split,
    _split_heads,
    _affine,
    host.expects_backward,
    host.autocasts,
    _concat,
    _keep,
    _steps,
    _place_of,
)


@host.public  # the default tracer cannot follow its choice
def _run_gates(head_dim: int, tensors: list[Tensor]) -> list[Tensor]:
    return rwkv7_gates.run(_KIT, head_dim, tensors)


@host.public
def _as_result(x: Tensor) -> Tensor:
    """Paddle 2.6's `to_static` drops the gradient of a half result that its graph also reads."""
    return paddle.assign(x) if host.is_legacy_static() and host.expects_backward([x]) else x


class OutputNorm(rwkv7.OutputNorm, Layer):
    _kit = _KIT


class RMSNorm(mamba3.RMSNorm, Layer):
    _kit = _KIT


class FusedNorm(mamba3.FusedNorm, Layer):
    _kit = _KIT


class RWKV7TimeMix(rwkv7.TimeMix, Layer):
    __doc__ = rwkv7.TimeMix.__doc__
    _kit, _norm_type = _KIT, OutputNorm

    def _gates(self, tensors: list[Tensor]) -> list[Tensor]:
        return _run_gates(self.head_dim, tensors)

    def _passed_on(self, v_first: Tensor) -> Tensor:
        return _as_result(v_first)


class RWKV7ChannelMix(rwkv7.ChannelMix, Layer):
    __doc__ = rwkv7.ChannelMix.__doc__
    _kit = _KIT


class Mamba3(mamba3.Block, Layer):
    __doc__ = mamba3.Block.__doc__
    _kit, _norm_type, _fused_norm_type = _KIT, RMSNorm, FusedNorm

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._record_activation(self._stated_activation or activation.FRESH)

    def _start_activation(self) -> None:
        """Paddle's state dicts have no metadata, so the record is a buffer."""
        self._has_record = paddle.in_dynamic_mode()  # a static program cannot hold one
        if self._has_record:
            index = activation.NAMES.index(self._stated_activation or activation.FRESH)
            place = self.dt_bias.place if self.dt_bias._is_initialized() else None
            record = paddle.to_tensor([index], "int32", place)
            record.name = f"{self.dt_bias.name}.{activation.INDEX_KEY}"
            self.register_buffer(activation.INDEX_KEY, record)

    def _record_activation(self, name: str) -> None:
        if self._has_record:
            record = self.A_activation_index  # which `to` casts with the weights
            record.copy_(paddle.to_tensor([activation.NAMES.index(name)]).cast(record.dtype), True)

    def _weights_activation(self) -> str:
        if not self._has_record:
            return activation.FRESH
        # `jit.save` reads every attribute in static mode, where no op may run on the buffer.
        return activation.NAMES[bool(self._buffers[activation.INDEX_KEY].numpy().any())]

    def _activation_for(self, x: Tensor) -> dict[str, Any]:
        if self._stated_activation is not None or not self._has_record:
            return {"A_activation": self._stated_activation or activation.FRESH}
        # The choice is in the graph, so a program that was traced before a load follows it too.
        return {"is_heavy_tail": self.A_activation_index}

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        *rest: Any,
        **options: Any,
    ) -> Any:
        """Only `set_state_dict` passes use_hook=False, and this is all it calls of a sublayer."""
        prefix = structured_name_prefix
        found = OrderedDict() if destination is None else destination
        if not use_hook and self._has_record:
            found[prefix + activation.INDEX_KEY] = self.A_activation_index  # before the weights
        elif not use_hook and self._stated_activation is None:
            raise activation.unknown("a static program cannot take A_activation from a checkpoint")
        found = super()._state_dict_impl(
            found,
            include_sublayers,
            prefix,
            include_non_persistable_buffer,
            use_hook,
            *rest,
            **options,
        )
        if not use_hook and self._has_record:
            weights = [*self._parameters, "in_proj.weight"]
            CheckedLoad(self._stated_activation, self._record_activation, prefix).watch(
                found, weights
            )
        return found


class ShortConvolution(parts.ShortConvolution, Layer):
    _kit = _KIT


class GatedRMSNorm(parts.GatedRMSNorm, Layer):
    _kit = _KIT


class ForgetGate(gated_delta.ForgetGate, Layer):
    _kit = _KIT


class GatedDeltaNet(gated_delta.GatedDeltaNet, Layer):
    __doc__ = gated_delta.GatedDeltaNet.__doc__
    _kit, _conv_type = _KIT, ShortConvolution
    _gated_norm_type, _norm_type = GatedRMSNorm, RMSNorm


class KimiDeltaAttention(gated_delta.KimiDeltaAttention, Layer):
    __doc__ = gated_delta.KimiDeltaAttention.__doc__
    _kit, _conv_type = _KIT, ShortConvolution
    _gated_norm_type, _gate_type = GatedRMSNorm, ForgetGate


class Mamba2(mamba2.Block, Layer):
    __doc__ = mamba2.Block.__doc__
    _kit, _conv_type, _gated_norm_type = _KIT, ShortConvolution, GatedRMSNorm
