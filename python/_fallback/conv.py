"""The causal convolution and its step."""

from __future__ import annotations

from .arrays import Tensor, Tensors
from .call import Call
from .sequences import Packing, kept_tokens, rows_of, scan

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


def line_up(
    call: Call, x: Tensor, state: Tensor, width: int, mask: Tensor, cu_seqlens: Tensor
) -> tuple[list[Tensor], Tensor, Tensor]:
    """x as each tap sees it, the history afterwards, and which tokens are kept, or None for all.

    The state is `[num_sequences, width - 1, channels]`, or None for zeros.
    """
    history = call.zeros(rows_of(call, x, cu_seqlens), width, call.xp.shape(x)[2])
    if state is not None:
        history = call.xp.concat([history[:, :1], state], 1)
    kept = kept_tokens(call, mask, cu_seqlens, x)
    if mask is not None:
        return *_masked(call, x, history, width, cu_seqlens, kept), kept
    if cu_seqlens is not None:
        return *_packed(call, call.where(kept, x), history, width, cu_seqlens), kept
    return *_dense(call, x, history, width), None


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
    state = None if initial_state is None else xp.swap(initial_state, 1, 2)
    taps, history, kept = line_up(call, x, state, width, mask, cu_seqlens)
    y = taps[0] * weight[:, 0]
    for tap in range(1, width):
        y = y + taps[tap] * weight[:, tap]
    y = y if bias is None else y + bias
    y = y * xp.sigmoid(y) if activation == "silu" else y
    return y if kept is None else call.where(kept, y), xp.swap(history, 1, 2)[:, :, 1:]


def causal_conv1d_step(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, activation: str
) -> Tensors:
    token = x if len(x.shape) == 3 else x[:, None]
    y, state = causal_conv1d(call, token, weight, bias, state, None, None, activation, True)
    return y if len(x.shape) == 3 else y[:, 0], state
