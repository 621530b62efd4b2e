"""Mamba-3's ops by their per-token definitions, in float64."""

from types import SimpleNamespace

import numpy as np

from .sequences import spans_of

INPUTS = ("q", "k", "v", "adt", "dt", "trap", "q_bias", "k_bias", "angles", "d", "z")
STATE = ("theta", "s", "k_prev", "v_prev")


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _starts(seq_len, cu_seqlens):
    return np.isin(np.arange(seq_len), 0 if cu_seqlens is None else cu_seqlens)


def bwd_dtrap_ddt(trap, dt, dfactor, dgamma_diag, cu_seqlens=None):
    lam, rest, g = sigmoid(trap), sigmoid(-trap), dfactor + dgamma_diag
    p = np.where(_starts(dt.shape[2], cu_seqlens), 0, np.roll(dfactor, 1, 2))
    return (lam * g + rest * p, dt * lam * rest * (g - p)), lambda *_: {}


def fused_trapezoid_weights(trap, dt, cu_seqlens=None):
    gamma = sigmoid(trap) * dt
    earlier = np.where(_starts(dt.shape[2], cu_seqlens), 0, sigmoid(-trap) * dt)

    def backward(*grads):
        ddt, dtrap = bwd_dtrap_ddt(trap, dt, *grads, cu_seqlens)[0]
        return {"trap": dtrap, "dt": ddt}

    return (gamma + np.roll(earlier, -1, 2), gamma), backward


def _pairs(x, count):
    return x[:, 0 : 2 * count : 2], x[:, 1 : 2 * count : 2]


def _turn(x, theta):
    turned = x.copy()
    (a, b), (new_a, new_b) = _pairs(x, theta.shape[1]), _pairs(turned, theta.shape[1])
    new_a[:] = a * np.cos(theta) - b * np.sin(theta)
    new_b[:] = b * np.cos(theta) + a * np.sin(theta)
    return turned


def _theta_grad(turned, grad, count):
    (a, b), (a_grad, b_grad) = _pairs(turned, count), _pairs(grad, count)
    return a * b_grad - b * a_grad


def _outer(rows, columns):
    return rows[:, :, None] * columns[:, None, :]


def fused_mamba3_scan(output_final_state=False, cu_seqlens=None, save=None, **tensors):
    """The parts of the state are arguments and outputs of their own."""
    x = SimpleNamespace(**{name: tensors.get(name) for name in INPUTS})
    (heads, value_dim), key_dim, count = x.v.shape[2:], x.q.shape[3], x.angles.shape[3]
    spans = spans_of(x.v.shape, cu_seqlens)
    widths = [(count,), (value_dim, key_dim), (key_dim,), (value_dim,)]
    final = [
        np.zeros((len(spans), heads, *width)) + tensors.get(name, 0)
        for name, width in zip(STATE, widths, strict=True)
    ]
    group = np.arange(heads) // (heads // x.q.shape[2])
    d = np.zeros((heads, 1)) if x.d is None else x.d[:, None]
    gate = np.ones(x.v.shape) if x.z is None else x.z * sigmoid(x.z)
    out, tokens = np.zeros(x.v.shape), {}
    for sequence, (row, steps) in enumerate(spans):
        theta, s, k_prev, v_prev = (part[sequence].copy() for part in final)
        for t in steps:
            dt, trap, v = x.dt[row, :, t, None], x.trap[row, :, t, None], x.v[row, t]
            decay, rate = np.exp(x.adt[row, :, t, None, None]), np.tanh(x.angles[row, t])
            theta = (theta + np.pi * rate * dt) % (2 * np.pi)
            q = _turn(x.q[row, t, group] + x.q_bias, theta)
            k = _turn(x.k[row, t, group] + x.k_bias, theta)
            kept = decay * (s + _outer(sigmoid(-trap) * dt * v_prev, k_prev))
            s = kept + _outer(sigmoid(trap) * dt * v, k)
            out[row, t] = (s @ q[:, :, None])[:, :, 0] + d * v
            tokens[row, t] = dt, trap, v, decay, rate, theta, q, k, kept, s, k_prev, v_prev
            k_prev, v_prev = k, v
        for part, value in zip(final, (theta, s, k_prev, v_prev), strict=True):
            part[sequence] = value

    def backward(y_grad, *final_grads):
        g = SimpleNamespace(**{n: np.zeros(tensors[n].shape) for n in INPUTS if n in tensors})
        initial = [np.zeros(p.shape) + (final_grads or [0] * 4)[i] for i, p in enumerate(final)]
        out_grad = y_grad * gate
        for sequence, (row, steps) in enumerate(spans):
            theta_grad, s_grad, k_next, v_next = (part[sequence] for part in initial)
            for t in reversed(steps):
                dt, trap, v, decay, rate, theta, q, k, kept, s, k_prev, v_prev = tokens[row, t]
                lam, rest, do = sigmoid(trap), sigmoid(-trap), out_grad[row, t]
                s_grad = s_grad + _outer(do, q)
                by_v, by_k = (v[:, None] @ s_grad)[:, 0], (s_grad @ k[:, :, None])[:, :, 0]
                q_grad, k_grad = (do[:, None] @ s)[:, 0], k_next + lam * dt * by_v
                g.v[row, t] = v_next + lam * dt * by_k + d * do
                g.adt[row, :, t] = (s_grad * kept).sum((1, 2))
                own = (by_v * k).sum(1, keepdims=True)

                s_grad = decay * s_grad
                by_v = (v_prev[:, None] @ s_grad)[:, 0]
                by_k = (s_grad @ k_prev[:, :, None])[:, :, 0]
                k_next, v_next = rest * dt * by_v, rest * dt * by_k
                earlier = (by_v * k_prev).sum(1, keepdims=True)

                theta_grad = theta_grad + _theta_grad(q, q_grad, count)
                theta_grad += _theta_grad(k, k_grad, count)
                by_turn = np.pi * (theta_grad * rate).sum(1, keepdims=True)
                g.dt[row, :, t] = (lam * own + rest * earlier + by_turn)[:, 0]
                g.trap[row, :, t] = (dt * lam * rest * (own - earlier))[:, 0]
                by_angle = theta_grad * np.pi * dt * (1 - rate**2)
                g.angles[row, t] = by_angle if len(rate) > 1 else by_angle.sum(0)
                for grad, tensor, bias in ((q_grad, g.q, g.q_bias), (k_grad, g.k, g.k_bias)):
                    np.add.at(tensor[row, t], group, _turn(grad, -theta))
                    bias += _turn(grad, -theta)
            for part, value in zip(initial, (theta_grad, s_grad, k_next, v_next), strict=True):
                part[sequence] = value
        if x.d is not None:
            g.d = (out_grad * x.v).sum((0, 1, 3))
        if x.z is not None:
            g.z = y_grad * out * sigmoid(x.z) * (1 + x.z * sigmoid(-x.z))
        return vars(g) | (dict(zip(STATE, initial, strict=True)) if "s" in tensors else {})

    return (out * gate, *(final if output_final_state else ())), backward


def fused_mamba3_step(**tensors):
    def with_axis(name, x):
        if name in ("adt", "dt", "trap"):
            return x.reshape(*x.shape[:2], 1)
        has_steps = name in ("q", "k", "v", "angles", "z")
        return x.reshape(x.shape[0], 1, *x.shape[-2:]) if has_steps else x

    whole = {name: with_axis(name, x) for name, x in tensors.items()}
    (y, *state), scan_backward = fused_mamba3_scan(True, **whole)

    def backward(y_grad, *state_grads):
        grads = scan_backward(y_grad.reshape(y.shape), *state_grads)
        return {name: grad.reshape(tensors[name].shape) for name, grad in grads.items()}

    return (y.reshape(tensors["v"].shape), *state), backward
