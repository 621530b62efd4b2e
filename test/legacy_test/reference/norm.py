"""The gated RMS norm, and the norm after a residual addition."""

import numpy as np


def fused_gated_rms_norm(
    x, gate, weight, *, eps=1e-6, activation="silu", norm_before_gate=True, group_size=None
):
    size = group_size or x.shape[-1]

    def group_means(values):
        return values.reshape(-1, size).mean(1).repeat(size).reshape(x.shape)

    sigmoid = np.exp(-np.logaddexp(0, -gate))
    factor, slope = sigmoid, sigmoid * (1 - sigmoid)
    if activation == "silu":
        factor, slope = gate * sigmoid, sigmoid + gate * slope
    inner, outer = (1, factor) if norm_before_gate else (factor, 1)
    root = np.sqrt(group_means((x * inner) ** 2) + eps)
    normed = x * inner / root

    def backward(out_grad):
        normed_grad = out_grad * weight * outer
        u_grad = (normed_grad - normed * group_means(normed_grad * normed)) / root
        factor_grad = out_grad * weight * normed if norm_before_gate else u_grad * x
        weight_grad = (out_grad * normed * outer).reshape(-1, len(weight)).sum(0)
        return {"x": u_grad * inner, "gate": factor_grad * slope, "weight": weight_grad}

    return (normed * weight * outer,), backward


def fused_add_norm(x, residual, weight, bias=None, eps=1e-5, rms=False):
    def mean(values):
        return values.sum(-1, keepdims=True) / max(x.shape[-1], 1)

    def centred(values):
        return values if rms else values - mean(values)

    total = residual + x
    root = np.sqrt(mean(centred(total) ** 2) + eps)
    normed, rows = centred(total) / root, tuple(range(x.ndim - 1))

    def backward(out_grad, total_grad):
        normed_grad = out_grad * weight
        grad = total_grad + (centred(normed_grad) - normed * mean(normed_grad * normed)) / root
        grads = {"x": grad, "residual": grad, "weight": (out_grad * normed).sum(rows)}
        return grads if bias is None else grads | {"bias": out_grad.sum(rows)}

    return (normed * weight + (0 if bias is None else bias), total), backward
