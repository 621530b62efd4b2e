"""The rotary ops."""

import numpy as np


def _pairs(rotary_dim, interleaved):
    """The first and the second channel of each pair."""
    pairs = np.arange(rotary_dim // 2)
    return (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + rotary_dim // 2)


def _turn(x, sin, cos, interleaved):
    """x is [batch, seq, heads, head_dim]; sin and cos are [batch or 1, seq, rotary_dim]."""
    a, b = _pairs(sin.shape[-1], interleaved)
    sin, cos = sin[:, :, None], cos[:, :, None]
    y = x.copy()
    y[..., a] = x[..., a] * cos[..., a] - x[..., b] * sin[..., a]
    y[..., b] = x[..., b] * cos[..., b] + x[..., a] * sin[..., b]

    def backward(g):
        dx = g.copy()
        dx[..., a] = g[..., a] * cos[..., a] + g[..., b] * sin[..., b]
        dx[..., b] = g[..., b] * cos[..., b] - g[..., a] * sin[..., a]
        return dx

    return y, backward


def _normalise(x, weight, eps):
    inverse = 1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)

    def backward(g):
        dx = inverse * g * weight - x * inverse**3 * np.mean(g * weight * x, -1, keepdims=True)
        return dx, np.sum(g * x * inverse, (0, 1, 2))

    return x * inverse * weight, backward


def tables(angles, interleaved):
    """sin and cos by channel, from angles by pair."""
    angles = np.repeat(angles, 2, -1) if interleaved else np.concatenate([angles, angles], -1)
    return np.sin(angles), np.cos(angles)


def _look_up(table, rows):
    table = table[None] if table.ndim == 2 else table if table.ndim == 3 else table[:, :, 0]
    return table[np.arange(len(table))[:, None], rows]


def fused_rotary_position_embedding(
    q,
    k=None,
    v=None,
    sin=None,
    cos=None,
    position_ids=None,
    use_neox_rotary_style=True,
    time_major=False,
    rotary_emb_base=10000.0,
):
    def swap(x):
        return x.swapaxes(0, 1) if time_major else x

    _, seq_len, _, head_dim = swap(q).shape
    if sin is None or cos is None:
        frequencies = rotary_emb_base ** (-np.arange(0, head_dim, 2) / head_dim)
        sin, cos = tables(np.outer(np.arange(seq_len), frequencies), interleaved=True)
    rows = np.arange(seq_len)[None] if position_ids is None else position_ids
    sin, cos = (_look_up(table, rows) for table in (sin, cos))
    given = {name: x for name, x in zip("qkv", (q, k, v), strict=True) if x is not None}
    turns = {name: _turn(swap(x), sin, cos, use_neox_rotary_style) for name, x in given.items()}

    def backward(*grads):
        by_name = dict(zip("qkv", grads, strict=True))
        return {name: swap(turns[name][1](swap(by_name[name]))) for name in given}

    return tuple(swap(turns[name][0]) if name in given else None for name in "qkv"), backward


def _positions(batch_size, seq_len, position_ids, offset, cu_seqlens):
    """[batch, seq], or with one more axis in front if position_ids has it."""
    sequence = np.arange(batch_size)[:, None].repeat(seq_len, 1)
    position = np.arange(seq_len)[None].repeat(batch_size, 0)
    if cu_seqlens is not None:
        for index, (begin, end) in enumerate(zip(cu_seqlens[:-1], cu_seqlens[1:], strict=True)):  # noqa: RUF007
            sequence[0, begin:end] = index
            position[0, begin:end] -= begin
    offset = np.reshape(offset, -1).astype(np.int64)
    added = offset[np.zeros_like(sequence) if len(offset) == 1 else sequence]
    return (position if position_ids is None else position_ids) + added


def fused_rope(
    q,
    k=None,
    *,
    style,
    base=10000.0,
    inv_freq=None,
    rotary_dim=None,
    scale=1.0,
    position_ids=None,
    offset=0,
    cu_seqlens=None,
    mrope_sections=None,
    q_norm=None,
    k_norm=None,
    norm_eps=1e-6,
    mrope_interleaved=False,
):
    if inv_freq is None:
        rotary_dim = q.shape[-1] if rotary_dim is None else rotary_dim
        inv_freq = base ** (-np.arange(0, rotary_dim, 2) / max(rotary_dim, 1))
    positions = _positions(*q.shape[:2], position_ids, offset, cu_seqlens)
    if mrope_sections is None:
        by_pair = positions[..., None]
    elif mrope_interleaved:
        count = len(mrope_sections)
        by_pair = positions[0, ..., None].repeat(sum(mrope_sections), -1)
        for axis in range(1, count):
            by_pair[..., axis : count * mrope_sections[axis] : count] = positions[axis, ..., None]
    else:
        by_pair = np.moveaxis(np.repeat(positions, mrope_sections, 0), 0, -1)
    interleaved = style == "interleaved"
    sin, cos = tables(by_pair * np.asarray(inv_freq, np.float64), interleaved)

    outputs, steps = [None, None], {}
    for index, (name, x, weight) in enumerate((("q", q, q_norm), ("k", k, k_norm))):
        if x is not None:
            x, unnormalise = (x, None) if weight is None else _normalise(x, weight, norm_eps)
            outputs[index], unturn = _turn(x, scale * sin, scale * cos, interleaved)
            steps[name] = index, unturn, unnormalise

    def backward(*output_grads):
        grads = {}
        for name, (index, unturn, unnormalise) in steps.items():
            grads[name] = unturn(output_grads[index])
            if unnormalise:
                grads[name], grads[f"{name}_norm"] = unnormalise(grads[name])
        return grads

    return tuple(outputs), backward


def fused_qkv_rope(qkv, num_heads, num_kv_heads, **options):
    total = num_heads + 2 * num_kv_heads
    heads = qkv.reshape(*qkv.shape[:2], total, qkv.shape[2] // total)
    q, k, v = np.split(heads, [num_heads, num_heads + num_kv_heads], axis=2)
    (q, k), rope_backward = fused_rope(q, k, **options)

    def backward(q_grad, k_grad, v_grad):
        grads = rope_backward(q_grad, k_grad)
        packed = np.concatenate([grads.pop("q"), grads.pop("k"), v_grad], axis=2)
        return {"qkv": packed.reshape(qkv.shape), **grads}

    return (q, k, v), backward
