"""Mamba-2's ops by their per-token definitions, in float64."""

import numpy as np

from .mamba3 import sigmoid, silu_slope
from .sequences import one_token, tokens_of, zeroed


def fused_mamba2_scan(
    x,
    dt,
    A,
    B,
    C,
    chunk_size=None,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    dt_softplus=False,
    dt_limit=(0.0, np.inf),
    return_final_states=False,
    mask=None,
    cu_seqlens=None,
    save=None,
):
    x, dt, B, C, z = (zeroed(each, mask) for each in (x, dt, B, C, z))
    heads, (*leading, groups, key_dim) = len(A), B.shape
    B, C = (each.repeat(heads // groups, 2) for each in (B, C))
    biased = dt + (0 if dt_bias is None else dt_bias)
    unclipped = np.logaddexp(0, biased) if dt_softplus else biased
    step = np.clip(unclipped, *dt_limit)[..., None, None]
    decay = np.exp(step * A[:, None, None])
    skip = 0 if D is None else D.reshape(heads, -1)
    gate = 1 if z is None else z * sigmoid(z)

    sequences = tokens_of(x.shape, cu_seqlens, mask)
    final = np.zeros((len(sequences), *x.shape[2:], key_dim))
    final += 0 if initial_states is None else initial_states
    out, decayed = skip * x + np.zeros(x.shape), {}

    def written(at):
        return x[at][:, :, None] * B[at][:, None]

    for sequence, sites in enumerate(sequences):
        state = final[sequence]
        for at in sites:
            decayed[at] = decay[at] * state
            state = decayed[at] + step[at] * written(at)
            out[at] += (state @ C[at][:, :, None])[:, :, 0]
        final[sequence] = state

    def backward(y_grad, final_grad=0):
        out_grad, initial_grad = y_grad * gate, np.zeros(final.shape) + final_grad
        dx, dB, dC, dstep, dlog = (np.zeros(each.shape) for each in (x, B, C, dt, dt))
        for sequence, sites in enumerate(sequences):
            grad = initial_grad[sequence]
            for at in reversed(sites):
                do = out_grad[at]
                grad = grad + do[:, :, None] * C[at][:, None]
                dC[at] = (do[:, None] @ (decayed[at] + step[at] * written(at)))[:, 0]
                dB[at] = (step[at] * x[at][:, None] @ grad)[:, 0]
                by_x = (grad @ B[at][:, :, None])[:, :, 0]
                dx[at] = step[at][:, 0] * by_x + skip * do
                dstep[at] = (by_x * x[at]).sum(1)
                dlog[at] = (grad * decayed[at]).sum((1, 2))
                grad = decay[at] * grad
            initial_grad[sequence] = grad
        within = (dt_limit[0] <= unclipped) & (unclipped <= dt_limit[1])
        ddt = (dstep + dlog * A) * within * (sigmoid(biased) if dt_softplus else 1)
        dB, dC = (g.reshape(*leading, groups, heads // groups, key_dim).sum(3) for g in (dB, dC))
        grads = {"x": dx, "dt": ddt, "A": (dlog * step[..., 0, 0]).sum((0, 1)), "B": dB, "C": dC}
        if D is not None:
            grads["D"] = (out_grad * x).sum((0, 1) if D.ndim == 2 else (0, 1, 3))
        if z is not None:
            grads["z"] = y_grad * out * silu_slope(z)
        if dt_bias is not None:
            grads["dt_bias"] = ddt.sum((0, 1))
        if initial_states is not None:
            grads["initial_states"] = initial_grad
        return grads

    return (out * gate, *[final] * return_final_states), backward


def fused_mamba2_step(dt_softplus=False, dt_limit=(0.0, np.inf), **tensors):
    def scan(state, **others):
        outputs, scan_backward = fused_mamba2_scan(
            **others,
            initial_states=state,
            dt_softplus=dt_softplus,
            dt_limit=dt_limit,
            return_final_states=True,
        )

        def backward(*output_grads):
            grads = scan_backward(*output_grads)
            grads["state"] = grads.pop("initial_states")
            return grads

        return outputs, backward

    axes = {"x": 2, "dt": 1, "B": 2, "C": 2, "z": 2}  # of one token
    shapes = {n: (len(x), 1, *x.shape[-axes[n] :]) for n, x in tensors.items() if n in axes}
    return one_token(scan, tensors, shapes, "x")
