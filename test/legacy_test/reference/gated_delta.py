"""The gated delta rule by its per-token definition, in float64."""

import numpy as np

from .sequences import tokens_of, zeroed


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _normalised(x, enabled):
    """x, and the map from its gradient to the input's."""
    if not enabled:
        return x, lambda grad: grad
    norm = np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)
    unit = x / norm
    return unit, lambda grad: (grad - unit * (grad * unit).sum(-1, keepdims=True)) / norm


def _gated(g, A_log, dt_bias, lower_bound):
    """The log decay, and its derivatives by g and A_log. g has an axis of channels."""
    x = g + (0 if dt_bias is None else dt_bias.reshape(g.shape[2:]))
    rate = 1 if A_log is None else np.exp(A_log)[:, None]
    if lower_bound is None:
        log = -rate * np.logaddexp(0, x)
        return log, -rate * _sigmoid(x), log
    log = lower_bound * _sigmoid(rate * x)
    slope = log * _sigmoid(-rate * x) * rate
    return log, slope, slope * x


def _outer(keys, values):
    return keys[:, :, None] * values[:, None, :]


def _read(states, keys):
    return (keys[:, None, :] @ states)[:, 0]


def _over_values(states, values):
    return (states @ values[:, :, None])[:, :, 0]


def gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    A_log=None,
    dt_bias=None,
    lower_bound=None,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    mask=None,
    cu_seqlens=None,
):
    def turned(state):
        return state.swapaxes(2, 3) if state_v_first else state

    q, k, v, g, beta = (zeroed(x, mask) for x in (q, k, v, g, beta))
    (*key_shape, key_dim), heads = q.shape, v.shape[2]
    group, per_channel = heads // key_shape[2], g.ndim == 4
    scale = key_dim**-0.5 if scale is None else scale
    (q, q_back), (k, k_back) = (_normalised(x, use_qk_l2norm_in_kernel) for x in (q, k))
    q, k = q.repeat(group, 2), k.repeat(group, 2)
    log, slope, rate_slope = g if per_channel else g[..., None], 1, 0
    if use_gate_in_kernel:
        log, slope, rate_slope = _gated(log, A_log, dt_bias, lower_bound)
    d, beta_slope = np.exp(log)[..., None], 1
    if use_beta_sigmoid_in_kernel:
        logit, beta = beta, (1 + allow_neg_eigval) * _sigmoid(beta)
        beta_slope = beta * _sigmoid(-logit)
    beta = beta[..., None]

    tokens = tokens_of(q.shape, cu_seqlens, mask)
    y, final = np.zeros(v.shape), np.zeros((len(tokens), heads, key_dim, v.shape[3]))
    if initial_state is not None:
        final += turned(initial_state)
    decayed, errors = {}, {}
    for sequence, sites in enumerate(tokens):
        state = final[sequence]
        for at in sites:
            decayed[at] = d[at] * state
            errors[at] = v[at] - _read(decayed[at], k[at])
            state = decayed[at] + _outer(k[at], beta[at] * errors[at])
            y[at] = scale * _read(state, q[at])
        final[sequence] = state

    def backward(y_grad, final_grad=None):
        dq, dk, dv, dlog = (np.zeros(x.shape) for x in (q, k, v, q))
        dbeta, initial_grad = np.zeros(v.shape[:3]), np.zeros(final.shape)
        if final_grad is not None:
            initial_grad += turned(final_grad)
        for sequence, sites in enumerate(tokens):
            grad = initial_grad[sequence]
            for at in reversed(sites):
                dy, update = scale * y_grad[at], beta[at] * errors[at]
                grad = grad + _outer(q[at], dy)
                update_grad = _read(grad, k[at])
                dq[at] = _over_values(decayed[at] + _outer(k[at], update), dy)
                dv[at] = beta[at] * update_grad
                dbeta[at] = (update_grad * errors[at]).sum(1)
                dk[at] = _over_values(grad, update) - _over_values(decayed[at], dv[at])
                grad = grad - _outer(k[at], dv[at])
                dlog[at] = (grad * decayed[at]).sum(2)
                grad = d[at] * grad
            initial_grad[sequence] = grad
        dlog = dlog if per_channel else dlog.sum(3, keepdims=True)
        dq, dk = (x.reshape(*key_shape, group, key_dim).sum(3) for x in (dq, dk))
        grads = {"q": q_back(dq), "k": k_back(dk), "v": dv, "g": (dlog * slope).reshape(g.shape)}
        grads["beta"] = dbeta * beta_slope
        if use_gate_in_kernel and A_log is not None:
            grads["A_log"] = (dlog * rate_slope).sum((0, 1, 3))
        if use_gate_in_kernel and dt_bias is not None:
            grads["dt_bias"] = grads["g"].sum((0, 1)).reshape(dt_bias.shape)
        if initial_state is not None:
            grads["initial_state"] = turned(initial_grad)
        return grads

    return (y, turned(final) if output_final_state else None), backward


def gated_delta_rule_step(q, k, v, g, beta, state, **options):
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    tokens = {name: x if q.ndim == 4 else x[:, None] for name, x in inputs.items()}
    (y, final), scan_backward = gated_delta_rule(
        **tokens, initial_state=state, output_final_state=True, **options
    )

    def backward(y_grad, final_grad):
        grads = scan_backward(y_grad.reshape(y.shape), final_grad)
        grads |= {name: grads[name].reshape(x.shape) for name, x in inputs.items()}
        grads["state"] = grads.pop("initial_state")
        return grads

    return (y.reshape(v.shape), final), backward
