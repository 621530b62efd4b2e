"""LSTM and GRU. Their products have the framework's own precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .arrays import Step, Tensor, Tensors
from .call import Call
from .sequences import scan


def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    product = call.xp.ops.matmul(x, call.xp.swap(weight, 0, 1))
    return product if bias is None else product + bias


def _gates(sums: Tensor, count: int) -> list[Tensor]:
    size = sums.shape[-1] // count
    return [sums[..., gate * size : (gate + 1) * size] for gate in range(count)]


def _scan_packed(
    call: Call, step: Step, state: Tensors, sums: Tensor, packing: Sequence[int], reverse: bool
) -> tuple[Tensors, Tensors]:
    """Takes and returns `[1, tokens, size]`. A stretch of steps runs on the states' first rows."""
    xp, stretches, end = call.xp, [], 0
    for steps, count in zip(packing[::2], packing[1::2], strict=True):
        start, end = end, end + steps * count
        stretches.append(call.reshape(sums[0, start:end], steps, count, -1))

    def ordered(tokens: Tensor) -> Tensor:
        steps = tokens.shape[0]
        return xp.take(tokens, steps - 1 - call.arange(steps)) if reverse else tokens

    order, pieces = -1 if reverse else 1, []
    for stretch in stretches[::order]:
        steps, count = stretch.shape[:2]
        after, outputs = xp.scan(step, tuple([s[:count] for s in state]), (ordered(stretch),))
        pairs = zip(after, state, strict=True)
        state = tuple([xp.concat([new, old[count:]], 0) for new, old in pairs])
        pieces.append([call.reshape(ordered(y), 1, steps * count, -1) for y in outputs])
    return state, tuple([xp.concat(list(ys), 1) for ys in zip(*pieces[::order], strict=True)])


def _layer(
    call: Call,
    step: Step,
    initial: list[tuple[Tensor, int]],
    x: Tensor,
    weight_ih: Tensor,
    bias_ih: Tensor,
    sequence_length: Tensor,
    reverse: bool,
    time_major: bool,
    precision: str,
    packing: Sequence[int],
    **_output_dtypes: bool,
) -> tuple[Tensors, Tensors]:
    """`initial` has each part of the state, or None, and its size."""
    xp = call.xp
    x = xp.swap(x, 0, 1) if time_major else x
    batch_size, seq_len = xp.shape(x)[:2]
    rows = packing[1] if packing else batch_size
    state = tuple([call.zeros(rows, size) if part is None else part for part, size in initial])
    if packing:
        sums = _linear(call, x, weight_ih, bias_ih)
        state, outputs = _scan_packed(call, step, state, sums, packing, reverse)
        return state, tuple([xp.swap(y, 0, 1) if time_major else y for y in outputs])
    kept = None
    if sequence_length is not None:
        rule = "sequence_length must be from 0 to seq_len = {last}"
        valid = call.check_range(sequence_length, 0, seq_len + 1, rule)
        kept = (
            call.arange(seq_len)[None] < call.indices(sequence_length, valid)[:, None]
        ) | ~valid[:, None]
        x, state = call.where(kept, x), tuple([call.nan_unless(valid, part) for part in state])

    def ordered(tokens: Tensor) -> Tensor:
        """In reverse a row's padding comes first, and leaves the state alone."""
        if not reverse or tokens is None or x.shape[1] == 0:
            return tokens
        return xp.swap(xp.take(xp.swap(tokens, 0, 1), seq_len - 1 - call.arange(seq_len)), 0, 1)

    sums = ordered(_linear(call, x, weight_ih, bias_ih))
    state, outputs = scan(call, step, state, (sums,), kept=ordered(kept))
    return state, tuple([xp.swap(ordered(y), 0, 1) if time_major else ordered(y) for y in outputs])


def fused_lstm(
    call: Call,
    weight_hh: Tensor,
    bias_hh: Tensor,
    initial_h: Tensor,
    initial_c: Tensor,
    weight_ho: Tensor,
    return_cells: bool,
    **layer: Any,
) -> Tensors:
    sigmoid, tanh = call.xp.sigmoid, call.xp.ops.tanh

    def step(state: Tensors, token: Tensors) -> tuple[Tensors, Tensors]:
        i, f, g, o = _gates(token[0] + _linear(call, state[0], weight_hh, bias_hh), 4)
        c = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
        h = h if weight_ho is None else _linear(call, h, weight_ho)
        return (h, c), (h, c) if return_cells else (h,)

    initial = [(initial_h, weight_hh.shape[1]), (initial_c, weight_hh.shape[0] // 4)]
    (h, c), outputs = _layer(call, step, initial, **layer)
    return outputs[0], h, c, outputs[-1]


def fused_gru(
    call: Call, weight_hh: Tensor, bias_hh: Tensor, initial_h: Tensor, **layer: Any
) -> Tensors:
    def step(state: Tensors, token: Tensors) -> tuple[Tensors, Tensors]:
        given = _gates(token[0], 3)
        recurrent = _gates(_linear(call, state[0], weight_hh, bias_hh), 3)
        r, z = [call.xp.sigmoid(given[gate] + recurrent[gate]) for gate in range(2)]
        h = z * state[0] + (1 - z) * call.xp.ops.tanh(given[2] + r * recurrent[2])
        return (h,), (h,)

    (h,), (y,) = _layer(call, step, [(initial_h, weight_hh.shape[1])], **layer)
    return y, h


def fused_rnn_stack(
    call: Call,
    x: Tensor,
    initial_h: Tensor,
    initial_c: Tensor,
    cell: str,
    bidirectional: bool,
    return_cells: bool,
    **others: Any,
) -> Tensors:
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_ho"
    count = sum([key.startswith("weight_ih") for key in others])
    weights = [{name: others.pop(f"{name}_{index}") for name in names} for index in range(count)]
    concat, directions = call.xp.concat, 2 if bidirectional else 1
    results: list[Tensors] = []
    for index, own in enumerate(weights):
        if own["weight_ih"] is None:
            break
        own.update(others, x=x, reverse=index % directions == 1)
        own["initial_h"] = None if initial_h is None else initial_h[index]
        if cell == "lstm":
            own["initial_c"] = None if initial_c is None else initial_c[index]
            results.append(fused_lstm(call, return_cells=return_cells, **own))
        else:
            del own["weight_ho"]
            results.append(fused_gru(call, **own))
        if len(results) % directions == 0:
            x = concat([each[0] for each in results[-directions:]], 2)
    h = concat([each[1][None] for each in results], 0)
    c = concat([each[2][None] for each in results], 0) if cell == "lstm" else None
    cells = concat([each[3] for each in results], 2) if return_cells else None
    return x, h, c, cells
