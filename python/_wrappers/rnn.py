"""The public forms of the LSTM and GRU ops."""

from __future__ import annotations

from . import _ops
from ._ops import Tensor, host, wrapper

# A state keeps its dtype. One that sums over time would stall in a half type if it were rounded
# after each call, so autocast makes it float32: an LSTM's c, and a GRU's h.


def _gru_dtypes(x: Tensor, h: Tensor | None) -> tuple[bool]:
    """The op's `float32_h`."""
    return (host.autocasts(x) if h is None else not host.is_half(h),)


def _lstm_dtypes(x: Tensor, h: Tensor | None, c: Tensor | None) -> tuple[bool, bool]:
    """The op's `float32_h` and `float32_c`."""
    return (
        h is not None and not host.is_half(h),
        host.autocasts(x) or (c is not None and not host.is_half(c)),
    )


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
    precision: str | None = None,
    save: bool | None = None,
) -> tuple[Tensor, Tensor]:
    tensors = host.autocast(x), weight_ih, weight_hh, bias_ih, bias_hh, initial_h
    precision = host.default_precision("rnn") if precision is None else precision
    save = host.expects_backward(tensors) if save is None else save
    options = reverse, time_major, precision, save
    return _ops.fused_gru(*tensors, sequence_length, *options, (), *_gru_dtypes(x, initial_h))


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
    precision: str | None = None,
    return_cells: bool = False,
    save: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    tensors = host.autocast(x), weight_ih, weight_hh, bias_ih, bias_hh, initial_h, initial_c
    precision = host.default_precision("rnn") if precision is None else precision
    save = host.expects_backward([*tensors, weight_ho]) if save is None else save
    options = reverse, time_major, precision, return_cells, save
    return _ops.fused_lstm(
        *tensors, sequence_length, weight_ho, *options, (), *_lstm_dtypes(x, initial_h, initial_c)
    )
