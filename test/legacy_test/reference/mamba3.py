"""Mamba-3's ops by their per-token definitions, in float64."""

from functools import partial
from types import SimpleNamespace

import numpy as np

from .sequences import one_token, tokens_of, zeroed

INPUTS = ("q", "k", "v", "adt", "dt", "trap", "q_bias", "k_bias", "angles", "d", "z")
WEIGHTS = ("mimo_v", "mimo_z", "mimo_out", "norm_weight")  # of the multi-input form
STATE = ("theta", "s", "k_prev", "v_prev")


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu_slope(x):
    return sigmoid(x) * (1 + x * sigmoid(-x))


def _starts(seq_len, cu_seqlens):
    return np.isin(np.arange(seq_len), 0 if cu_seqlens is None else cu_seqlens)


def _without_padding(cu_seqlens, *arrays):
    end = np.inf if cu_seqlens is None else cu_seqlens[-1]
    return tuple(np.where(np.arange(x.shape[2]) < end, x, 0) for x in arrays)


def bwd_dtrap_ddt(trap, dt, dfactor, dgamma_diag, cu_seqlens=None):
    trap, dt, dfactor, dgamma_diag = _without_padding(cu_seqlens, trap, dt, dfactor, dgamma_diag)
    lam, rest, g = sigmoid(trap), sigmoid(-trap), dfactor + dgamma_diag
    p = np.where(_starts(dt.shape[2], cu_seqlens), 0, np.roll(dfactor, 1, 2))
    return (lam * g + rest * p, dt * lam * rest * (g - p)), lambda *_: {}


def fused_trapezoid_weights(trap, dt, cu_seqlens=None):
    trap, dt = _without_padding(cu_seqlens, trap, dt)
    gamma = sigmoid(trap) * dt
    earlier = np.where(_starts(dt.shape[2], cu_seqlens), 0, sigmoid(-trap) * dt)

    def backward(*grads):
        ddt, dtrap = bwd_dtrap_ddt(trap, dt, *grads, cu_seqlens)[0]
        return {"trap": dtrap, "dt": ddt}

    return (gamma + np.roll(earlier, -1, 2), gamma), backward


def _turn(x, theta, pairs):
    """x is [heads, ranks, key_dim]. `pairs` has the first channels, and then their partners."""
    turned, cos, sin = x.copy(), np.cos(theta)[:, None], np.sin(theta)[:, None]
    a, b = (x[..., each] for each in pairs)
    turned[..., pairs[0]], turned[..., pairs[1]] = a * cos - b * sin, b * cos + a * sin
    return turned


def _theta_grad(turned, grad, pairs):
    a, b = pairs
    return (turned[..., a] * grad[..., b] - turned[..., b] * grad[..., a]).sum(1)


def _t(x):
    return x.swapaxes(-1, -2)


def _mixed(out, z, mimo_z, mimo_out, norm_weight, eps):
    """y from each rank's result, and the map from y's gradient to those of these arguments."""
    size = 1 if norm_weight is None else np.sqrt((out**2).mean(-1, keepdims=True) + eps)
    unit, weight = out / size, 1 if norm_weight is None else norm_weight[:, None]
    logit = None if z is None else z[:, :, :, None] * mimo_z
    gate = 1 if z is None else logit * sigmoid(logit)

    def backward(y_grad):
        y_grad, grads = y_grad[:, :, :, None], {}
        grads["mimo_out"] = (y_grad * unit * weight * gate).sum((0, 1))
        if z is not None:
            by_logit = y_grad * unit * weight * mimo_out * silu_slope(logit)
            grads["z"] = (by_logit * mimo_z).sum(3)
            grads["mimo_z"] = (by_logit * z[:, :, :, None]).sum((0, 1))
        by_normed = y_grad * gate * mimo_out
        if norm_weight is None:
            return by_normed, grads
        grads["norm_weight"] = (by_normed * unit).sum((0, 1, 3))
        by_unit = by_normed * weight
        return (by_unit - unit * (by_unit * unit).mean(-1, keepdims=True)) / size, grads

    return (unit * weight * gate * mimo_out).sum(3), backward


def _scan(tensors, pairs, output_final_state, cu_seqlens, mask=None, norm_eps=None):
    """The multi-input scan. The parts of the state are arguments and outputs of their own."""
    x = SimpleNamespace(**{name: tensors.get(name) for name in (*INPUTS, *WEIGHTS)})
    (heads, ranks, value_dim), key_dim, count = x.mimo_v.shape, x.q.shape[4], x.angles.shape[3]
    sequences = tokens_of(x.v.shape, cu_seqlens, mask)
    shapes = (heads, count), (heads, value_dim, key_dim), (ranks, heads, key_dim), x.v.shape[2:]
    final = [
        np.zeros((len(sequences), *shape)) + tensors.get(name, 0)
        for name, shape in zip(STATE, shapes, strict=True)
    ]
    final[2] = final[2].swapaxes(1, 2)  # here the heads come before the ranks
    group = np.arange(heads) // (heads // x.q.shape[3])
    d = 0 if x.d is None else x.d[:, None, None]
    out, tokens = np.zeros((*x.v.shape[:3], ranks, value_dim)), {}
    for sequence, sites in enumerate(sequences):
        theta, s, k_prev, v_prev = (part[sequence].copy() for part in final)
        for row, t in sites:
            adt, dt, trap = (each[row, :, t, None, None] for each in (x.adt, x.dt, x.trap))
            v, decay, rate = x.v[row, t], np.exp(adt), np.tanh(x.angles[row, t])
            theta = (theta + np.pi * rate * dt[:, 0]) % (2 * np.pi)
            q = _turn(x.q[row, t].swapaxes(0, 1)[group] + x.q_bias, theta, pairs)
            k = _turn(x.k[row, t].swapaxes(0, 1)[group] + x.k_bias, theta, pairs)
            values, values_prev = v[:, None] * x.mimo_v, v_prev[:, None] * x.mimo_v
            kept = decay * (s + _t(sigmoid(-trap) * dt * values_prev) @ k_prev)
            s = kept + _t(sigmoid(trap) * dt * values) @ k
            out[row, t] = q @ _t(s) + d * values
            tokens[row, t] = dt, trap, v, decay, rate, theta, q, k, kept, s, k_prev, v_prev
            k_prev, v_prev = k, v
        for part, value in zip(final, (theta, s, k_prev, v_prev), strict=True):
            part[sequence] = value
    final[2] = final[2].swapaxes(1, 2)
    y, mixed_backward = _mixed(
        out, zeroed(x.z, mask), x.mimo_z, x.mimo_out, x.norm_weight, norm_eps
    )

    def backward(y_grad, *final_grads):
        g = SimpleNamespace(**{n: np.zeros(v.shape) for n, v in vars(x).items() if v is not None})
        out_grad, mixed_grads = mixed_backward(y_grad)
        initial = [np.zeros(p.shape) + (final_grads or [0] * 4)[i] for i, p in enumerate(final)]
        initial[2] = initial[2].swapaxes(1, 2)
        for sequence, sites in enumerate(sequences):
            theta_grad, s_grad, k_next, v_next = (part[sequence] for part in initial)
            for row, t in reversed(sites):
                dt, trap, v, decay, rate, theta, q, k, kept, s, k_prev, v_prev = tokens[row, t]
                lam, rest, do = sigmoid(trap), sigmoid(-trap), out_grad[row, t]
                values, values_prev = v[:, None] * x.mimo_v, v_prev[:, None] * x.mimo_v
                s_grad = s_grad + _t(do) @ q
                by_v, values_grad = values @ s_grad, lam * dt * (k @ _t(s_grad)) + d * do
                q_grad, k_grad = do @ s, k_next + lam * dt * by_v
                g.v[row, t] = v_next + (values_grad * x.mimo_v).sum(1)
                g.adt[row, :, t] = (s_grad * kept).sum((1, 2))
                own = (by_v * k).sum((1, 2), keepdims=True)
                if x.d is not None:
                    g.d += (do * values).sum((1, 2))

                s_grad = decay * s_grad
                by_v, prev_grad = values_prev @ s_grad, rest * dt * (k_prev @ _t(s_grad))
                k_next, v_next = rest * dt * by_v, (prev_grad * x.mimo_v).sum(1)
                earlier = (by_v * k_prev).sum((1, 2), keepdims=True)
                g.mimo_v += values_grad * v[:, None] + prev_grad * v_prev[:, None]

                theta_grad = theta_grad + _theta_grad(q, q_grad, pairs)
                theta_grad += _theta_grad(k, k_grad, pairs)
                by_turn = np.pi * (theta_grad * rate).sum(1)
                g.dt[row, :, t] = (lam * own + rest * earlier).ravel() + by_turn
                g.trap[row, :, t] = (dt * lam * rest * (own - earlier)).ravel()
                by_angle = theta_grad * np.pi * dt[:, 0] * (1 - rate**2)
                g.angles[row, t] = by_angle if len(rate) > 1 else by_angle.sum(0)
                for grad, tensor, bias in ((q_grad, g.q, g.q_bias), (k_grad, g.k, g.k_bias)):
                    unturned = _turn(grad, -theta, pairs)
                    np.add.at(tensor[row, t].swapaxes(0, 1), group, unturned)
                    bias += unturned
            for part, value in zip(initial, (theta_grad, s_grad, k_next, v_next), strict=True):
                part[sequence] = value
        initial[2] = initial[2].swapaxes(1, 2)
        state_grads = dict(zip(STATE, initial, strict=True)) if "s" in tensors else {}
        return vars(g) | mixed_grads | state_grads

    return (y, *(final if output_final_state else ())), backward


def fused_mamba3_mimo_scan(
    output_final_state=False, cu_seqlens=None, mask=None, norm_eps=1e-5, **tensors
):
    count, half = tensors["angles"].shape[3], tensors["q"].shape[4] // 2
    pairs = slice(count), slice(half, half + count)
    return _scan(tensors, pairs, output_final_state, cu_seqlens, mask, norm_eps)


def fused_mamba3_scan(output_final_state=False, cu_seqlens=None, mask=None, save=None, **tensors):
    """One rank with weights of 1, whose rotation pairs neighbouring channels."""
    axes = {"q": 2, "k": 2, "q_bias": 1, "k_bias": 1, "k_prev": 1}
    ranked = {n: np.expand_dims(x, axes[n]) if n in axes else x for n, x in tensors.items()}
    ranked |= dict.fromkeys(WEIGHTS[:3], np.ones(tensors["v"].shape[2:])[:, None])
    end = 2 * tensors["angles"].shape[3]
    pairs = slice(0, end, 2), slice(1, end, 2)
    outputs, ranked_backward = _scan(ranked, pairs, output_final_state, cu_seqlens, mask)

    def backward(*grads):
        grads = ranked_backward(*(g.reshape(y.shape) for g, y in zip(grads, outputs, strict=False)))
        return {
            name: g.reshape(tensors[name].shape) for name, g in grads.items() if name in tensors
        }

    return tuple(y[:, 0] if index == 3 else y for index, y in enumerate(outputs)), backward


def _step(scan, key_axes, tensors):
    """`key_axes` is how many axes a token of q has."""
    batch_size, axes = len(tensors["v"]), {"q": key_axes, "k": key_axes, "v": 2, "angles": 2}
    shapes = {name: (batch_size, 1, *tensors[name].shape[-count:]) for name, count in axes.items()}
    shapes |= dict.fromkeys(["adt", "dt", "trap"], (batch_size, shapes["v"][2], 1))
    return one_token(partial(scan, True), tensors, shapes | {"z": shapes["v"]}, "v")


def fused_mamba3_step(**tensors):
    return _step(fused_mamba3_scan, 2, tensors)


def fused_mamba3_mimo_step(norm_eps=1e-5, **tensors):
    return _step(partial(fused_mamba3_mimo_scan, norm_eps=norm_eps), 3, tensors)
