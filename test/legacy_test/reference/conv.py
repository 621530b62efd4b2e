"""The causal convolution, token by token."""

import numpy as np

from .sequences import spans_of


def causal_conv1d(
    x,
    weight,
    bias=None,
    *,
    activation=None,
    initial_state=None,
    output_final_state=False,
    mask=None,
    cu_seqlens=None,
):
    channels, width = weight.shape
    spans = spans_of(x.shape, cu_seqlens)
    kept = [(row, [t for t in steps if mask is None or mask[row, t]]) for row, steps in spans]
    final = np.zeros((len(spans), channels, width - 1))
    y, slopes, lines = np.zeros(x.shape), np.ones(x.shape), []
    for n, (row, steps) in enumerate(kept):
        before = final[n] if initial_state is None else initial_state[n]
        line = np.concatenate([before, x[row, steps].T], 1)  # all that enters the window
        for i, t in enumerate(steps):
            y[row, t] = z = (weight * line[:, i : i + width]).sum(1) + (0 if bias is None else bias)
            if activation == "silu":
                sigmoid = np.exp(-np.logaddexp(0, -z))
                y[row, t], slopes[row, t] = z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))
        final[n] = line[:, len(steps) :]
        lines.append(line)

    def backward(y_grad, final_grad=None):
        grads = {"x": np.zeros(x.shape), "weight": np.zeros(weight.shape)}
        grads |= {"bias": np.zeros(channels), "initial_state": np.zeros(final.shape)}
        for n, (row, steps) in enumerate(kept):
            line_grad = np.zeros(lines[n].shape)
            if final_grad is not None:
                line_grad[:, len(steps) :] = final_grad[n]
            for i, t in enumerate(steps):
                z_grad = y_grad[row, t] * slopes[row, t]
                line_grad[:, i : i + width] += z_grad[:, None] * weight
                grads["weight"] += z_grad[:, None] * lines[n][:, i : i + width]
                grads["bias"] += z_grad
            grads["initial_state"][n] = line_grad[:, : width - 1]
            grads["x"][row, steps] = line_grad[:, width - 1 :].T
        absent = {"bias": bias is None, "initial_state": initial_state is None}
        return {name: grad for name, grad in grads.items() if not absent.get(name)}

    return (y, final if output_final_state else None), backward


def causal_conv1d_step(x, weight, bias=None, *, state, activation=None):
    shape = (len(x), 1, x.shape[-1])
    (y, new_state), whole_backward = causal_conv1d(
        x.reshape(shape),
        weight,
        bias,
        activation=activation,
        initial_state=state,
        output_final_state=True,
    )

    def backward(y_grad, state_grad):
        grads = whole_backward(y_grad.reshape(shape), state_grad)
        grads["state"] = grads.pop("initial_state")
        return grads | {"x": grads["x"].reshape(x.shape)}

    return (y.reshape(x.shape), new_state), backward
