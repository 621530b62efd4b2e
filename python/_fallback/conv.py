"""The causal convolution and its step."""

from __future__ import annotations

from .arrays import Tensor, Tensors
from .call import Call
from .sequences import Packing, as_bools, rows_of, scan

# Each of the three ways to line tokens up takes x and the history, which is
# `[num_sequences, width, channels]`: a slot of zeros, so that it is never empty, and the state. It
# returns x as each tap sees it, and the history afterwards.
Windows = tuple[list[Tensor], Tensor]


def _dense(call: Call, x: Tensor, history: Tensor, width: int) -> Windows:
    both = call.xp.concat([history, x], 1)
    return [*[both[:, tap + 1 : tap + 1 - width] for tap in range(width - 1)], x], both[:, -width:]


def _packed(call: Call, x: Tensor, history: Tensor, width: int, cu_seqlens: Tensor) -> Windows:
    xp = call.xp
    _, seq_len, channels = xp.shape(x)
    count = xp.shape(history)[0]
    packing = Packing(call, cu_seqlens, seq_len)
    both = xp.concat([x[0], call.reshape(history, count * width, channels)], 0)
    both = call.nan_unless(packing.valid, both)

    def take(sequences: Tensor, positions: Tensor) -> Tensor:
        """A negative position is in the history."""
        starts = xp.take(packing.bounds, sequences)
        origins = call.where(positions >= 0, starts, (sequences + 1) * width + seq_len)
        return xp.take(both, call.where(packing.valid, origins + positions))

    backs = range(width - 1, -1, -1)
    lengths = packing.bounds[1:] - packing.bounds[:-1]
    after = [take(call.arange(count), lengths - 1 - back) for back in backs]
    taps = [take(packing.sequences, packing.positions - back)[None] for back in backs]
    return taps, xp.ops.stack(after, 1)


def _masked(
    call: Call, x: Tensor, history: Tensor, width: int, cu_seqlens: Tensor, mask: Tensor
) -> Windows:
    def step(states: Tensors, token: Tensors) -> tuple[Tensors, Tensors]:
        window = call.xp.concat([states[0], token[0][:, None]], 1)[:, 1:]
        return (window,), (window,)

    (history,), (windows,) = scan(call, step, (history,), (x,), cu_seqlens, mask)
    return [windows[:, :, tap] for tap in range(width)], history


def causal_conv1d(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    initial_state: Tensor,
    mask: Tensor,
    cu_seqlens: Tensor,
    activation: str,
    output_final_state: bool,
) -> Tensors:
    xp, width = call.xp, weight.shape[1]
    history = call.zeros(rows_of(call, x, cu_seqlens), width, xp.shape(x)[2])
    if initial_state is not None:
        history = xp.concat([history[:, :1], xp.swap(initial_state, 1, 2)], 1)
    if mask is not None:
        mask = as_bools(call, mask)
        taps, history = _masked(call, x, history, width, cu_seqlens, mask)
    elif cu_seqlens is not None:
        taps, history = _packed(call, x, history, width, cu_seqlens)
    else:
        taps, history = _dense(call, x, history, width)
    y = taps[0] * weight[:, 0]
    for tap in range(1, width):
        y = y + taps[tap] * weight[:, tap]
    y = y if bias is None else y + bias
    y = y * xp.sigmoid(y) if activation == "silu" else y
    return y if mask is None else call.where(mask, y), xp.swap(history, 1, 2)[:, :, 1:]


def causal_conv1d_step(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, activation: str
) -> Tensors:
    token = x if len(x.shape) == 3 else x[:, None]
    y, state = causal_conv1d(call, token, weight, bias, state, None, None, activation, True)
    return y if len(x.shape) == 3 else y[:, 0], state
