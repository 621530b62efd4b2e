"""LSTM and GRU, one token at a time."""

import numpy as np


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _lstm_cell(from_x, from_h, h, c):
    i, f, g, o = np.split(from_x + from_h, 4, -1)
    i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
    new_c = f * c + i * g
    squashed = np.tanh(new_c)

    def backward(dh, dc):
        dc = dc + dh * o * (1 - squashed**2)
        parts = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2)
        sums = np.concatenate([*parts, dh * squashed * o * (1 - o)], -1)
        return sums, sums, 0, dc * f

    return o * squashed, new_c, backward


def _gru_cell(from_x, from_h, h, c):
    (x_r, x_z, x_n), (h_r, h_z, h_n) = np.split(from_x, 3, -1), np.split(from_h, 3, -1)
    r, z = _sigmoid(x_r + h_r), _sigmoid(x_z + h_z)
    n = np.tanh(x_n + r * h_n)

    def backward(dh, dc):
        dn = dh * (1 - z) * (1 - n**2)
        shared = dn * h_n * r * (1 - r), dh * (h - n) * z * (1 - z)
        return np.concatenate([*shared, dn], -1), np.concatenate([*shared, dn * r], -1), dh * z, dc

    return z * h + (1 - z) * n, c, backward


def _layer(cell, gates, sequence_length=None, reverse=False, time_major=False, **given):
    """Rows that are past their length sit a token out, which also starts them late in reverse."""

    def by_time(array):
        return array if time_major else array.swapaxes(0, 1)

    given = {name: value for name, value in given.items() if value is not None}
    x, w_ih, w_hh = by_time(given["x"]), given["weight_ih"], given["weight_hh"]
    w_ho = given.get("weight_ho")
    seq_len, batch_size, _ = x.shape
    hidden, output = len(w_hh) // gates, w_hh.shape[1]
    lengths = np.full(batch_size, seq_len) if sequence_length is None else sequence_length
    h = given.get("initial_h", np.zeros((batch_size, output))).copy()
    c = given.get("initial_c", np.zeros((batch_size, hidden))).copy()
    y, cells = np.zeros((seq_len, batch_size, output)), np.zeros((seq_len, batch_size, hidden))
    tape = []
    for time in range(seq_len)[:: -1 if reverse else 1]:
        rows = time < lengths
        old_h = h[rows]
        from_x = x[time, rows] @ w_ih.T + given.get("bias_ih", 0)
        wide, c[rows], undo = cell(from_x, old_h @ w_hh.T + given.get("bias_hh", 0), old_h, c[rows])
        h[rows] = wide if w_ho is None else wide @ w_ho.T
        y[time, rows], cells[time, rows] = h[rows], c[rows]
        tape.append((time, rows, old_h, wide, undo))

    def backward(y_grad, h_grad, c_grad=None, cells_grad=None):
        dh, dc = h_grad.copy(), np.zeros_like(c) if c_grad is None else c_grad.copy()
        grads = {name: np.zeros(value.shape) for name, value in given.items()}
        grads = {"bias_ih": 0, "bias_hh": 0, **grads, "initial_h": dh, "initial_c": dc}
        for time, rows, old_h, wide, undo in reversed(tape):
            into_h = dh[rows] + by_time(y_grad)[time, rows]
            into_c = dc[rows] + (0 if cells_grad is None else by_time(cells_grad)[time, rows])
            if w_ho is not None:
                grads["weight_ho"] += into_h.T @ wide
                into_h = into_h @ w_ho
            d_from_x, d_from_h, direct, dc[rows] = undo(into_h, into_c)
            dh[rows] = d_from_h @ w_hh + direct
            by_time(grads["x"])[time, rows] = d_from_x @ w_ih
            grads["weight_ih"] += d_from_x.T @ x[time, rows]
            grads["weight_hh"] += d_from_h.T @ old_h
            grads["bias_ih"] += d_from_x.sum(0)
            grads["bias_hh"] += d_from_h.sum(0)
        return {name: grads[name] for name in given}

    return (by_time(y), h, c, by_time(cells)), backward


def fused_lstm(return_cells=False, precision=None, save=None, **arguments):
    (y, h, c, cells), backward = _layer(_lstm_cell, 4, **arguments)
    return (y, h, c, cells if return_cells else None), backward


def fused_gru(precision=None, save=None, **arguments):
    outputs, backward = _layer(_gru_cell, 3, **arguments)
    return outputs[:2], backward


def fused_rnn_stack(
    x, cell="lstm", bidirectional=False, return_cells=False, precision=None, save=None, **given
):
    """The weights come by name and number, as in `weight_ih_0`."""
    directions, is_lstm = 1 + bidirectional, cell == "lstm"
    states = [name for name in ("initial_h", "initial_c") if name in given]
    shared = {name: given[name] for name in ("sequence_length", "time_major") if name in given}
    results = []
    for index in range(sum(name.startswith("weight_ih") for name in given)):
        own = {name[:-2]: each for name, each in given.items() if name.endswith(f"_{index}")}
        own |= {name: given[name][index] for name in states}
        step, gates = (_lstm_cell, 4) if is_lstm else (_gru_cell, 3)
        results.append(_layer(step, gates, x=x, reverse=index % directions, **own, **shared))
        if len(results) % directions == 0:
            x = np.concatenate([outputs[0] for outputs, _ in results[-directions:]], -1)
    _, h, c, cells = zip(*(outputs for outputs, _ in results), strict=True)
    count = len(results)

    def backward(y_grad, h_grad, c_grad, cells_grad):
        grads = {name: np.zeros_like(given[name]) for name in states}
        for first in reversed(range(0, count, directions)):
            y_grads, y_grad = np.split(y_grad, directions, -1), 0
            for index, seed in enumerate(y_grads, first):
                of_cells = np.split(cells_grad, count, -1)[index] if return_cells else None
                own = results[index][1](
                    seed, h_grad[index], c_grad[index] if is_lstm else None, of_cells
                )
                y_grad = y_grad + own.pop("x")
                for name in states:
                    grads[name][index] = own.pop(name)
                grads |= {f"{name}_{index}": grad for name, grad in own.items()}
        return {"x": y_grad, **grads}

    cells = np.concatenate(cells, -1) if return_cells else None
    return (x, np.stack(h), np.stack(c) if is_lstm else None, cells), backward
