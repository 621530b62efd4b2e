"""The public forms of the LSTM and GRU ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from . import _ops
from ._ops import Tensor, attributes, host, wrapper

MOST_WEIGHTS = 8  # the size of fused_rnn_stack's arrays


class Packing(tuple[int, ...]):
    """The ops' `packing`. The layers pass it in the place of `sequence_length`."""


def _lengths_and_packing(given: Tensor | None) -> tuple[Tensor | None, tuple[int, ...]]:
    return (None, given) if isinstance(given, Packing) else (given, ())


def _in_float32(
    cell: str, x: Tensor, initial_h: Tensor | None, initial_c: Tensor | None = None
) -> tuple[bool, bool]:
    """Whether the final h and c are float32.

    A state keeps its dtype. One that sums over time would stall in a half type if it were rounded
    after each call, so autocast makes it float32: an LSTM's c, and a GRU's h.
    """
    autocasts = host.autocasts(x)
    h = (cell == "gru" and autocasts) if initial_h is None else not host.is_half(initial_h)
    return h, autocasts or (initial_c is not None and not host.is_half(initial_c))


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
    lengths, packing = _lengths_and_packing(sequence_length)
    float32_h, _ = _in_float32("gru", x, initial_h)
    options = reverse, time_major, precision, save, packing
    return _ops.fused_gru(*tensors, lengths, *options, float32_h)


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
    lengths, packing = _lengths_and_packing(sequence_length)
    float32_h, float32_c = _in_float32("lstm", x, initial_h, initial_c)
    options = reverse, time_major, precision, return_cells, save, packing
    return _ops.fused_lstm(*tensors, lengths, weight_ho, *options, float32_h, float32_c)


def _arrays_of(weights: Sequence[Sequence[Tensor | None]]) -> list[Tensor | None]:
    """All weight_ih, then all weight_hh and so on, each filled up with None."""
    name, wanted = "fused_rnn_stack", "a sequence of (weight_ih, weight_hh, ...)"
    if not isinstance(weights, (list, tuple)):
        raise attributes.wrong_type(name, "weights", wanted, weights)
    if len(weights) > MOST_WEIGHTS:
        problem = f"must have at most {MOST_WEIGHTS} items, but has {len(weights)}"
        raise ValueError(f"{name}: weights {problem}. Run the further layers in another call")
    arrays: list[Tensor | None] = [None] * (5 * MOST_WEIGHTS)
    for index, own in enumerate(weights):
        if not isinstance(own, (list, tuple)) or not 2 <= len(own) <= 5 or own[0] is None:
            wanted = "weight_ih, weight_hh and at most three more"
            raise attributes.wrong_type(name, f"weights[{index}]", wanted, own)
        for kind, tensor in enumerate(own):
            arrays[kind * MOST_WEIGHTS + index] = tensor
    return arrays


@wrapper
def fused_rnn_stack(
    x: Tensor,
    weights: Sequence[Sequence[Tensor | None]],
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    *,
    cell: str = "lstm",
    bidirectional: bool = False,
    sequence_length: Tensor | None = None,
    time_major: bool = False,
    precision: str | None = None,
    return_cells: bool = False,
    save: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    tensors, arrays = (host.autocast(x), initial_h, initial_c), _arrays_of(weights)
    precision = host.default_precision("rnn") if precision is None else precision
    save = host.expects_backward([*tensors, *arrays]) if save is None else save
    lengths, packing = _lengths_and_packing(sequence_length)
    float32_h, float32_c = _in_float32(cell, x, initial_h, initial_c)
    options = cell, bidirectional, time_major, precision, return_cells, save, packing
    run: Callable[..., tuple[Tensor, Tensor, Tensor | None, Tensor | None]] = _ops.fused_rnn_stack
    return run(*tensors, lengths, *arrays, *options, float32_h, float32_c)
