"""RWKV-7's ops by their per-token definitions, in float64."""

import numpy as np

from .mamba3 import sigmoid
from .sequences import spans_of, tokens_of


def decay_of(w, form):
    """d, and its derivative by w."""
    with np.errstate(over="ignore", invalid="ignore"):
        if form == "log":
            log, slope = w, 1
        elif form == "double_exp":
            log = slope = -np.exp(w)
        else:
            log = -np.exp(-0.5) / (1 + np.exp(-w))
            slope = log / (1 + np.exp(w))
        d = np.exp(log)
        return d, np.where(d == 0, 0, d * slope)


def _outer(rows, columns):
    return rows[:, :, None] * columns[:, None, :]


def _times(matrices, vectors):
    return (matrices @ vectors[:, :, None])[:, :, 0]


def _under(matrices, vectors):
    return (vectors[:, None, :] @ matrices)[:, 0]


def generalized_delta_rule(
    r,
    w,
    k,
    v,
    a,
    b,
    initial_state=None,
    output_final_state=True,
    head_first=False,
    mask=None,
    decay="double_exp",
    scale=1.0,
    cu_seqlens=None,
    save=None,
):
    def turned(x):
        return x.swapaxes(1, 2) if head_first else x

    r, w, k, v, a, b = map(turned, (r, w, k, v, a, b))
    d, slope = decay_of(w, decay)
    kept = np.ones(r.shape[:2], bool) if mask is None else mask.reshape(r.shape[:2]) != 0
    spans = spans_of(r.shape, cu_seqlens)
    tokens = [[(row, t) for t in steps if kept[row, t]] for row, steps in spans]
    y, final = np.zeros(v.shape), np.zeros((len(spans), *v.shape[2:], r.shape[3]))
    if initial_state is not None:
        final += initial_state
    before = {}
    for sequence, sites in enumerate(tokens):
        state = final[sequence].copy()
        for at in sites:
            before[at] = state
            state = state * d[at][:, None] + _outer(_times(state, a[at]), b[at])
            state += _outer(v[at], k[at])
            y[at] = scale * _times(state, r[at])
        final[sequence] = state

    def backward(y_grad, final_grad=0):
        y_grad = scale * turned(y_grad)
        grads = {name: np.zeros((v if name == "v" else r).shape) for name in "rwkvab"}
        initial_grad = np.zeros(final.shape) + final_grad
        for sequence, sites in enumerate(tokens):
            grad, after = initial_grad[sequence], final[sequence]
            for at in reversed(sites):
                state = before[at]
                grad = grad + _outer(y_grad[at], r[at])
                u_grad = _times(grad, b[at])
                grads["r"][at] = _under(after, y_grad[at])
                grads["w"][at] = (grad * state).sum(1) * slope[at]
                grads["k"][at] = _under(grad, v[at])
                grads["v"][at] = _times(grad, k[at])
                grads["a"][at] = _under(state, u_grad)
                grads["b"][at] = _under(grad, _times(state, a[at]))
                grad, after = grad * d[at][:, None] + _outer(u_grad, a[at]), state
            initial_grad[sequence] = grad
        grads = {name: turned(grad) for name, grad in grads.items()}
        if initial_state is not None:
            shared = len(initial_state) != len(final)
            grads["initial_state"] = initial_grad.sum(0, keepdims=True) if shared else initial_grad
        return grads

    return (turned(y), final)[: 1 + output_final_state], backward


def generalized_delta_rule_step(r, w, k, v, a, b, state, head_first=False, **options):
    inputs = {"r": r, "w": w, "k": k, "v": v, "a": a, "b": b}
    if r.ndim == 4:
        tokens = inputs
    else:
        tokens, head_first = {name: x[:, None] for name, x in inputs.items()}, False
    (y, final), scan_backward = generalized_delta_rule(
        **tokens, initial_state=state, head_first=head_first, **options
    )

    def backward(y_grad, final_grad):
        grads = scan_backward(y_grad.reshape(y.shape), final_grad)
        shaped = {name: grads[name].reshape(x.shape) for name, x in inputs.items()}
        return {**shaped, "state": grads["initial_state"]}

    return (y.reshape(v.shape), final), backward


def fused_token_shift(x, mus, previous=None, cu_seqlens=None, *, mask=None):
    """It takes a list of mu, and returns each mix and then `last`."""
    sequences = tokens_of(x.shape, cu_seqlens, mask)
    last = np.zeros((len(sequences), x.shape[2])) + (0 if previous is None else previous)
    shifted, kept = np.zeros(x.shape), np.zeros((*x.shape[:2], 1), bool)
    for sequence, tokens in enumerate(sequences):
        for token in tokens:
            shifted[token], last[sequence], kept[token] = last[sequence], x[token], True
    x = np.where(kept, x, 0)

    def backward(*output_grads):
        *mix_grads, carried = output_grads
        mix_grads = [np.where(kept, grad, 0) for grad in mix_grads]
        pairs = list(zip(mix_grads, mus, strict=True))
        shifted_grad = sum(grad * mu for grad, mu in pairs)
        x_grad, carried = sum(mix_grads) - shifted_grad, carried.copy()
        for sequence, tokens in enumerate(sequences):
            for token in reversed(tokens):
                x_grad[token] += carried[sequence]
                carried[sequence] = shifted_grad[token]
        grads = {"x": x_grad} if previous is None else {"x": x_grad, "previous": carried}
        for index, (grad, mu) in enumerate(pairs):
            grads[f"mu{index}"] = (grad * (shifted - x)).sum((0, 1)).reshape(mu.shape)
        return grads

    return (*[x + (shifted - x) * mu for mu in mus], last), backward


def _over_head(x):
    return x.sum(-1, keepdims=True)


def fused_squared_relu(x):
    return (np.maximum(x, 0) ** 2,), lambda out_grad: {"x": 2 * np.maximum(x, 0) * out_grad}


def fused_rwkv7_gates(x_w, x_a, x_g, w0, w1, w2, a0, a1, a2, g1, g2, **value):
    """Only the fallback has a gradient, and the layers' tests check it."""
    mixed = None
    if value:
        share = sigmoid(value["v0"] + value["x_v"] @ value["v1"] @ value["v2"])
        mixed = (1 - share) * value["v"] + share * value["v_first"]
    w, rate = w0 + np.tanh(x_w @ w1) @ w2, a0 + x_a @ a1 @ a2
    return (w, rate, sigmoid(x_g @ g1) @ g2, mixed), lambda *grads: {}


def fused_rwkv7_value(v, v_first, logit, v0):
    share = sigmoid(v0 + logit)

    def backward(out_grad):
        logit_grad = out_grad * (v_first - v) * share * (1 - share)
        grads = {"v": out_grad * (1 - share), "v_first": out_grad * share}
        return grads | {"logit": logit_grad, "v0": logit_grad.sum((0, 1))}

    return ((1 - share) * v + share * v_first,), backward


def fused_rwkv7_key(k, rate, k_k, k_a, rate_is_logit=False):
    rate = sigmoid(rate) if rate_is_logit else rate
    slope = rate * (1 - rate) if rate_is_logit else 1
    norm = np.sqrt(_over_head((k * k_k) ** 2))
    divisor = np.maximum(norm, 1e-12)
    unit, gain = k * k_k / divisor, 1 + (rate - 1) * k_a

    def backward(k_grad, a_grad, b_grad):
        unit_grad = b_grad * rate - a_grad
        scaled_grad = (unit_grad - (norm >= 1e-12) * unit * _over_head(unit * unit_grad)) / divisor
        return {
            "k": scaled_grad * k_k + k_grad * gain,
            "rate": (b_grad * unit + k_grad * k * k_a) * slope,
            "k_k": (scaled_grad * k).sum((0, 1)),
            "k_a": (k_grad * k * (rate - 1)).sum((0, 1)),
        }

    return (k * gain, -unit, unit * rate), backward


def fused_rwkv7_output(y, r, k, v, g, r_k, weight, bias, eps=64e-5):
    def mean(x):
        return _over_head(x) / max(y.shape[-1], 1)

    deviation = np.sqrt(mean((y - mean(y)) ** 2) + eps)
    normed, bonus = (y - mean(y)) / deviation, _over_head(r * k * r_k)
    ungated = normed * weight + bias + bonus * v

    def backward(out_grad):
        grad = out_grad * g
        normed_grad, bonus_grad = grad * weight, _over_head(grad * v)
        return {
            "y": (normed_grad - mean(normed_grad) - normed * mean(normed_grad * normed))
            / deviation,
            "r": bonus_grad * k * r_k,
            "k": bonus_grad * r * r_k,
            "v": grad * bonus,
            "g": out_grad * ungated,
            "r_k": (bonus_grad * r * k).sum((0, 1)),
            "weight": (grad * normed).sum((0, 1)),
            "bias": grad.sum((0, 1)),
        }

    return (ungated * g,), backward
