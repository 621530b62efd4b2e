"""The split of Mamba-3's projection."""

import numpy as np

from .mamba3 import sigmoid


def _softplus(x):
    """With its slope."""
    return np.logaddexp(0, x), sigmoid(x)


def _heavy_tail(x):
    tail = 1 / (1 + np.abs(x))
    return np.where(x >= 0, 1 + x, tail), np.where(x >= 0, 1, tail**2)


def _norm(x, weight, groups, eps):
    x = x.reshape(*x.shape[:2], groups, len(weight))
    root = np.sqrt((x**2).mean(-1, keepdims=True) + eps)
    normed = x / root

    def backward(grad):
        along = (grad * weight * normed).mean(-1, keepdims=True)
        x_grad = (grad * weight - normed * along) / root
        return x_grad.reshape(*x.shape[:2], groups * len(weight)), (grad * normed).sum((0, 1, 2))

    return normed * weight, backward


def fused_mamba3_split(
    x,
    dt_bias,
    k_weight,
    q_weight,
    is_heavy_tail=None,
    num_groups=1,
    A_activation="softplus",
    A_floor=1e-4,
    eps=1e-5,
):
    widths = [num_groups * len(k_weight)] * 2 + [len(dt_bias)] * 3
    k, q, dt, a, trap, angles = np.split(x, np.cumsum(widths), -1)
    k, k_backward = _norm(k, k_weight, num_groups, eps)
    q, q_backward = _norm(q, q_weight, num_groups, eps)
    heavy = A_activation == "heavy_tail" if is_heavy_tail is None else is_heavy_tail[0]
    (dt, dt_slope), (a, a_slope) = _softplus(dt + dt_bias), (_heavy_tail if heavy else _softplus)(a)
    rate = np.maximum(a, A_floor)

    def backward(q_grad, k_grad, *others):
        adt_grad, dt_grad, trap_grad = [grad.swapaxes(1, 2) for grad in others[:3]]
        (k_grad, k_weight_grad), (q_grad, q_weight_grad) = k_backward(k_grad), q_backward(q_grad)
        dt_grad = (dt_grad - adt_grad * rate) * dt_slope
        a_grad = -adt_grad * dt * a_slope * (a >= A_floor)
        return {
            "x": np.concatenate(
                [k_grad, q_grad, dt_grad, a_grad, trap_grad, others[3][:, :, 0]], -1
            ),
            "dt_bias": dt_grad.sum((0, 1)),
            "k_weight": k_weight_grad,
            "q_weight": q_weight_grad,
        }

    scalars = [each.swapaxes(1, 2) for each in (-dt * rate, dt, trap)]
    return (q, k, *scalars, angles[:, :, None]), backward
