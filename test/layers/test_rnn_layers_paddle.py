"""The Paddle layers against Paddle's own, on the CPU."""

import functools
import importlib.util
import itertools
import sys
from unittest import mock

import numpy as np
import pytest
import runners
from op_test import assert_close, normal
from reference import rnn

paddle = runners.require_host("paddle")

from runners.paddle_runner import IS_PADDLE_2, predict, static_program  # noqa: E402

from seqfuse.incubate import nn  # noqa: E402

each_cell = pytest.mark.parametrize("cell", ["LSTM", "GRU"])
needs_paddle_3 = pytest.mark.skipif(IS_PADDLE_2, reason="Paddle 2.6's LSTM has no proj_size")
LENGTHS = np.array([2, 5, 3])


@pytest.fixture(autouse=True)
def on_the_cpu():
    paddle.set_device("cpu")
    paddle.seed(0)


def tensor(*shape):
    return paddle.to_tensor(normal(*shape).astype("float32"), stop_gradient=False)


def flat(results):
    return paddle.utils.flatten(results)


def outputs_and_grads(layer, x, states=None, lengths=None):
    outputs = flat(layer(x, states, None if lengths is None else paddle.to_tensor(lengths)))
    loss = sum(
        (y * paddle.arange(y.size, dtype=y.dtype).sin().reshape(y.shape)).sum() for y in outputs
    )
    by_key = {
        key: p for key, p in layer.state_dict().items() if "cell" in key and not p.stop_gradient
    }
    sources = [
        x,
        *(flat(states) if states is not None else []),
        *(by_key[key] for key in sorted(by_key)),
    ]
    return [each.numpy() for each in (*outputs, *paddle.grad(loss, sources))]


def rows_alone(forward, time_major, x, states, lengths):
    """Runs each row of a batch without its padding, and puts the results together."""
    x, ys, finals = x.transpose([1, 0, 2]) if time_major else x, [], []
    for row, length in enumerate(lengths.tolist()):
        own = paddle.utils.map_structure(lambda state, row=row: state[:, row : row + 1], states)
        y, final = forward(x[row, :length].unsqueeze(int(time_major)), own)
        y = y.squeeze(int(time_major))
        ys.append(paddle.concat([y, paddle.zeros([9, y.shape[1]])])[: x.shape[1]])
        finals.append(flat(final))
    states = [paddle.concat(parts, 1) for parts in zip(*finals, strict=True)]
    return paddle.stack(ys, int(time_major)), states


def assert_same(actual, expected, tolerance=1e-5):
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert_close(a, b, tolerance, f"result {index}")


@each_cell
@pytest.mark.parametrize(
    ("layers", "direction", "time_major", "ragged"),
    list(itertools.product([1, 3], ["forward", "bidirect"], [False, True], [False, True])),
)
def test_outputs_and_gradients_equal_paddles(cell, layers, direction, time_major, ragged):
    theirs, ours = (
        getattr(each, cell)(4, 6, layers, direction, time_major) for each in (paddle.nn, nn)
    )
    assert ours.set_state_dict(theirs.state_dict()) == ([], [])
    assert list(ours.state_dict()) == list(theirs.state_dict())
    if ragged and direction == "bidirect":  # where Paddle's own gradients are wrong
        theirs.forward = functools.partial(rows_alone, theirs.forward, time_major)
    count = layers * ours.num_directions
    states = tensor(count, 3, 6) if cell == "GRU" else (tensor(count, 3, 6), tensor(count, 3, 6))
    arguments = (
        tensor(5, 3, 4) if time_major else tensor(3, 5, 4),
        states,
        LENGTHS if ragged else None,
    )
    assert_same(outputs_and_grads(ours, *arguments), outputs_and_grads(theirs, *arguments))


@needs_paddle_3
@pytest.mark.parametrize("source", ["paddle", "seqfuse"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_projected_checkpoint_moves_both_ways(source, nested, tmp_path):
    """Here Paddle's flat keys name the wrong tensors."""
    theirs, ours = (each.LSTM(2, 4, 2, "bidirect", proj_size=2) for each in (paddle.nn, nn))
    saver, loader = (theirs, ours) if source == "paddle" else (ours, theirs)
    if nested:
        saver, loader = paddle.nn.Sequential(saver), paddle.nn.Sequential(loader)
    paddle.save(saver.state_dict(), str(tmp_path / "weights"))
    loader.set_state_dict(paddle.load(str(tmp_path / "weights")))
    x = tensor(3, 5, 2)
    assert_same(outputs_and_grads(ours, x), outputs_and_grads(theirs, x))


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("off", [["bias_hh"], ["bias_ih", "bias_hh"]])
def test_a_missing_bias_is_a_zero_one(layers, off):
    options = {f"{name}_attr": False for name in off}
    ours = theirs = nn.LSTM(4, 4, layers, **options)
    if layers == 1 or len(off) == 1:  # otherwise Paddle's constructor fails
        theirs = paddle.nn.LSTM(4, 4, layers, **options)
        ours.set_state_dict(theirs.state_dict())
    zeroed = nn.LSTM(4, 4, layers)
    for key, parameter in zeroed.state_dict().items():
        if "cell" in key:
            parameter.set_value(0 * parameter if key[-7:] in off else theirs.state_dict()[key])
    x = tensor(3, 5, 4)
    assert_same(*([y.numpy() for y in flat(layer(x))] for layer in (ours, zeroed)))
    assert sum(not p.stop_gradient for p in ours.parameters()) == layers * (4 - len(off))


def test_flat_keys_alone_load():
    saver, loader = nn.GRU(4, 6, 2), nn.GRU(4, 6, 2)
    assert loader.set_state_dict({k: v for k, v in saver.state_dict().items() if "_l" in k}) == (
        [],
        [],
    )
    np.testing.assert_array_equal(loader.weight_hh_l1.numpy(), saver.weight_hh_l1.numpy())


def test_a_projection_with_ragged_lengths():
    layer = nn.LSTM(4, 3, 2, proj_size=2)
    assert layer.weight_ih_l1.shape == layer.state_dict()["weight_ih_l1"].shape == [12, 2]
    y, (h, c) = layer(tensor(3, 5, 4), None, paddle.to_tensor(LENGTHS))
    assert (h.shape, c.shape) == ([2, 3, 2], [2, 3, 3])
    np.testing.assert_array_equal(y.numpy().any(-1), np.arange(5) < LENGTHS[:, None])


def test_the_cells_are_in_time_order_and_differentiable():
    layer, x = nn.LSTM_fullc(4, 6, 1, "bidirect"), tensor(3, 5, 4)
    _, _, cells = layer(x, None, paddle.to_tensor(LENGTHS))
    assert cells.shape == [5, 2, 3, 6]
    seed, expected_grad = normal(5, 2, 3, 6), 0
    for direction, holder in enumerate([layer[0].cell_fw, layer[0].cell_bw]):
        weights = {name: p.numpy().astype("float64") for name, p in holder.named_parameters()}
        outputs, backward = rnn.fused_lstm(
            x=x.numpy(), **weights, sequence_length=LENGTHS, reverse=direction, return_cells=True
        )
        assert_close(cells.numpy()[:, direction], outputs[3].swapaxes(0, 1), 1e-5)
        expected_grad += backward(*(0 * y for y in outputs[:3]), seed[:, direction].swapaxes(0, 1))[
            "x"
        ]
    assert_close(
        paddle.grad(cells, x, paddle.to_tensor(seed, "float32"))[0].numpy(), expected_grad, 1e-5
    )


@each_cell
def test_backward_after_eval_has_no_dropout(cell):
    dropping, plain = (getattr(nn, cell)(4, 6, 2, dropout=p, drop_connect=p) for p in (0.5, 0))
    plain.set_state_dict(dropping.state_dict())
    x = tensor(3, 5, 4)
    expected = outputs_and_grads(plain, x)
    assert not np.allclose(outputs_and_grads(dropping, x)[0], expected[0])
    dropping.eval()
    assert_same(outputs_and_grads(dropping, x), expected, 0)


def test_drop_connect_uses_one_mask_for_all_steps():
    layer, plain, x = nn.LSTM(4, 16, drop_connect=0.25), nn.LSTM(4, 16), tensor(3, 5, 4)
    y, _ = layer(x)
    kept = paddle.grad(y.sum(), layer.weight_hh_l0)[0].numpy() != 0
    assert kept.mean() == pytest.approx(0.75, abs=0.06)
    plain.set_state_dict(layer.state_dict())
    plain.weight_hh_l0.set_value((layer.weight_hh_l0.numpy() * kept / 0.75).astype("float32"))
    assert_close(y.numpy(), plain(x)[0].numpy(), 1e-6)


@each_cell
def test_a_bfloat16_layer_runs(cell):
    layer, x = getattr(nn, cell)(4, 6, 2, "bidirect"), tensor(3, 5, 4)
    expected = layer(x)[0].numpy()
    layer.to(dtype="bfloat16")
    y = layer(x.cast("bfloat16"))[0]
    assert y.dtype == paddle.bfloat16
    assert_close(y.cast("float32").numpy(), expected, 2e-2)


@each_cell
def test_saved_for_inference(cell, tmp_path):
    layer, x = getattr(nn, cell)(4, 6, 2, "bidirect", dropout=0.5), tensor(3, 5, 4)
    layer.eval()
    expected = [y.numpy() for y in flat(layer(x))]
    spec = paddle.static.InputSpec([-1, -1, 4], name="x")
    paddle.jit.save(paddle.jit.to_static(layer, [spec], full_graph=True), str(tmp_path / "model"))
    assert_same(predict(tmp_path / "model", {"x": x.numpy()}), expected, 1e-6)


def test_training_in_a_static_program():
    feed = {"x": normal(3, 5, 4).astype("float32"), "lengths": LENGTHS}
    with static_program() as program:
        x, lengths = (
            paddle.static.data("x", [-1, -1, 4]),
            paddle.static.data("lengths", [-1], "int64"),
        )
        loss = nn.LSTM(4, 6, 2, "bidirect")(x, None, lengths)[0].square().mean()
        paddle.optimizer.SGD(5.0).minimize(loss)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(paddle.static.default_startup_program())
        losses = [executor.run(program, feed, [loss])[0] for _ in range(20)]
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.LSTM(4, 0), ValueError, "hidden_size must be at least 1, but is 0"),
        (lambda: nn.LSTM(4, 3, proj_size=3), ValueError, "proj_size must be below hidden_size"),
        (lambda: nn.GRU(4, 3, direction="backward"), ValueError, "direction must be one of"),
        (lambda: nn.GRU(4, 3, drop_connect=2), ValueError, "drop_connect must be from 0 to 1"),
        (lambda: nn.GRU(4, 3, precision="half"), ValueError, "precision must be"),
        (lambda: nn.LSTM(4, 3)(tensor(2, 5, 4), tensor(1, 2, 3)), TypeError, "a pair of tensors"),
        (lambda: nn.GRU(4, 3, 2)(tensor(2, 5, 4), tensor(3, 2, 3)), ValueError, "directions = 2,"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_gru_of_g2p_en_gives_its_phonemes():
    if not importlib.util.find_spec("g2p_en"):
        pytest.skip("g2p_en is not installed")
    # Its dictionaries come from nltk, which would download them. Its network needs none.
    stand_ins = {
        name: mock.MagicMock() for name in ("nltk", "nltk.corpus", "nltk.tokenize", "inflect")
    }
    with mock.patch.dict(sys.modules, stand_ins):
        theirs = importlib.import_module("g2p_en").G2p()
    encoder, decoder = nn.GRU(256, 256), nn.GRU(256, 256)
    names = {"weight_ih": "w_ih", "weight_hh": "w_hh", "bias_ih": "b_ih", "bias_hh": "b_hh"}
    for layer, prefix in ((encoder, "enc"), (decoder, "dec")):
        layer.set_state_dict(
            {f"{k}_l0": getattr(theirs, f"{prefix}_{v}") for k, v in names.items()}
        )

    words = ["activationist", "kernel", "a", "recurrently", "xylophonic", "thoroughbred", "gnocchi"]
    letters = np.zeros((len(words), 20), int)
    for row, word in zip(letters, words, strict=True):
        row[: len(word) + 1] = [theirs.g2idx[letter] for letter in [*word, "</s>"]]
    lengths = paddle.to_tensor([len(word) + 1 for word in words])
    _, state = encoder(paddle.to_tensor(theirs.enc_emb[letters]), None, lengths)
    steps = [np.full((len(words), 1), theirs.p2idx["<s>"])]
    for _ in range(20):
        y, state = decoder(paddle.to_tensor(theirs.dec_emb[steps[-1]]), state)
        steps.append((y.numpy() @ theirs.fc_w.T + theirs.fc_b).argmax(-1))
    for word, row in zip(words, np.hstack(steps[1:]), strict=True):
        phonemes = [theirs.idx2p[index] for index in row]
        assert phonemes[: phonemes.index("</s>")] == theirs.predict(word)


@pytest.mark.parametrize("kind", ["GRU", "LSTM_fullc"])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("has_states", [False, True])
def test_lengths_on_the_cpu_skip_the_padding(kind, time_major, has_states, monkeypatch):
    layer, lengths = getattr(nn, kind)(4, 6, 2, "bidirect", time_major), [3, 0, 11, 1, 6, 0, 3]
    x = tensor(12, 7, 4) if time_major else tensor(7, 12, 4)
    h, c = tensor(4, 7, 6), tensor(4, 7, 6)
    states = (h if kind == "GRU" else (h, c)) if has_states else None
    op = mock.Mock(wraps=nn.functional.fused_rnn_stack)
    monkeypatch.setattr(nn.functional, "fused_rnn_stack", op)
    padded = outputs_and_grads(layer, x, states, lengths)
    monkeypatch.setattr("seqfuse._layers.rnn_padding._COST", {False: 0, True: 0})
    assert_same(outputs_and_grads(layer, x, states, lengths), padded)
    assert [np.prod(call.args[0].shape[:2]) for call in op.call_args_list] == [7 * 12, 24]
