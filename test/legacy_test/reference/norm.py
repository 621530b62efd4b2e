"""The gated RMS norm."""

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
