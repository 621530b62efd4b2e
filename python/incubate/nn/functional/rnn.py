"""The public forms of the LSTM and GRU ops. Every host shares this source."""

from __future__ import annotations

from . import _ops
from ._ops import Tensor, host, wrapper


@wrapper
def fused_gru(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    sequence_length: Tensor | None = None,
    reverse: bool = False,
    time_major: bool = False,
    precision: str = "tf32",
    save: bool | None = None,
) -> tuple[Tensor, Tensor]:
    tensors = host.autocast(x), weight_ih, weight_hh, bias_ih, bias_hh, initial_h
    save = host.expects_backward(tensors) if save is None else save
    return _ops.fused_gru(*tensors, sequence_length, reverse, time_major, precision, save)


@wrapper
def fused_lstm(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    *,
    sequence_length: Tensor | None = None,
    weight_ho: Tensor | None = None,
    reverse: bool = False,
    time_major: bool = False,
    precision: str = "tf32",
    return_cells: bool = False,
    save: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    tensors = host.autocast(x), weight_ih, weight_hh, bias_ih, bias_hh, initial_h, initial_c
    save = host.expects_backward([*tensors, weight_ho]) if save is None else save
    return _ops.fused_lstm(
        *tensors, sequence_length, weight_ho, reverse, time_major, precision, return_cells, save
    )
