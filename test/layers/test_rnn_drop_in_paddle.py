"""Code that is written for Paddle's recurrent layers and cells works on SeqFuse's."""

import copy

import numpy as np
import pytest
import runners
from op_test import assert_close, normal

paddle = runners.require_host("paddle")

from paddle.jit.sot.opcode_translator.executor.executor_cache import (  # noqa: E402
    OpcodeExecutorCache,
)
from paddle.jit.sot.psdb import check_no_breakgraph  # noqa: E402
from paddle.quantization import ImperativeQuantAware  # noqa: E402
from runners.paddle_runner import IS_PADDLE_2, autocast_on_any_device  # noqa: E402

from seqfuse.incubate import nn  # noqa: E402

each_layer = pytest.mark.parametrize("kind", ["LSTM", "GRU"])
each_cell = pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
each_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell"])


@pytest.fixture(autouse=True)
def on_the_cpu():
    paddle.set_device("cpu")
    OpcodeExecutorCache().clear()


def pair(kind, *arguments, **options):
    """Ours and Paddle's, with the first values that one seed gives each."""
    layers = []
    for library in (nn, paddle.nn):
        paddle.seed(1)
        layers.append(getattr(library, kind)(*arguments, **options))
    return layers


def tensor(*shape):
    return paddle.to_tensor(normal(*shape).astype("float32"), stop_gradient=False)


def tokens(kind):
    return tensor(3, 4) if "Cell" in kind else tensor(3, 5, 4)


def assert_same(actual, expected, tolerance=1e-5):
    for a, b in zip(*map(paddle.utils.flatten, (actual, expected)), strict=True):
        assert_close(a.numpy(), b.numpy(), tolerance)


def outputs_and_grads(layer, *arguments):
    layer.clear_gradients()
    outputs = paddle.utils.flatten(layer(*arguments))
    sum(y.sin().sum() for y in outputs).backward()
    return [*outputs, *[p.grad.clone() for p in layer.parameters() if not p.stop_gradient]]


class Net(paddle.nn.Layer):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        y, state = self.rnn(x)
        return self.rnn(x, state)[0] + y


@each_kind
def test_it_looks_like_paddles(kind):
    options = {} if "Cell" in kind else {"num_layers": 2, "direction": "bidirect", "dropout": 0.1}
    ours, theirs = pair(kind, 4, 6, **options)
    assert isinstance(ours, type(theirs))
    assert type(ours) in {type(theirs)}
    assert repr(ours) == repr(theirs)
    assert {name for name in vars(theirs) if name[0] != "_"} <= set(vars(ours))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same(ours.parameters(), theirs.parameters(), 0)
    twin, x = copy.deepcopy(ours), tokens(kind)
    ours.eval(), twin.eval()
    assert_same(twin(x), ours(x), 0)


@each_cell
@pytest.mark.parametrize("options", [{}, {"bias_ih_attr": False}], ids=["plain", "no_bias"])
@pytest.mark.parametrize("wrapper", ["RNN", "BiRNN"])
def test_a_cell_equals_paddles(kind, options, wrapper):
    x, lengths, results = tensor(3, 5, 4), paddle.to_tensor([2, 5, 3]), []
    for cell in pair(kind, 4, 6, **options):
        layer = paddle.nn.RNN(cell) if wrapper == "RNN" else paddle.nn.BiRNN(cell, cell)
        results.append(outputs_and_grads(layer, x, None, lengths))
    assert_same(*results)


@each_cell
def test_a_cells_state_broadcasts(kind):
    ours, theirs = pair(kind, 4, 6)
    x, h = tensor(3, 4), tensor(1, 6)
    state = h if kind == "GRUCell" else [h, h]
    assert_same(ours(x, state), theirs(x, state))


def test_an_lstm_cell_takes_stacked_states_and_further_axes():
    ours, theirs = pair("LSTMCell", 4, 6)
    x, state = tensor(5, 3, 4), tensor(2, 5, 3, 6)
    assert_same(ours(x, state), theirs(x, state))


@each_cell
@pytest.mark.skipif(not IS_PADDLE_2, reason="Paddle 3 cannot train its own cells in this loop")
@pytest.mark.filterwarnings("ignore:.*runs in the framework's own ops")
def test_a_cell_trains_in_a_static_loop(kind):
    ours, theirs = (paddle.nn.RNN(cell) for cell in pair(kind, 4, 6))
    x, static = tensor(3, 5, 4), paddle.jit.to_static(ours, full_graph=True)
    assert_same(outputs_and_grads(static, x), outputs_and_grads(theirs, x))


@each_layer
def test_a_replaced_weight_is_used(kind):
    x, results = tokens(kind), []
    for layer in pair(kind, 4, 6):
        start = paddle.nn.initializer.Assign(2 * layer.weight_hh_l0.numpy())
        shape = layer.weight_hh_l0.shape
        layer.weight_hh_l0 = paddle.create_parameter(shape, "float32", default_initializer=start)
        layer.flatten_parameters()
        y = layer(x)[0]
        y.sum().backward()
        results.append([y, layer.weight_hh_l0.grad])
    assert_same(*results)


@each_kind
def test_weight_norm(kind):
    (ours, theirs), x = pair(kind, 4, 6), tokens(kind)
    name = "weight_hh" + "_l0" * ("Cell" not in kind)
    paddle.nn.utils.weight_norm(ours, name)
    for scaled in (getattr(ours, f"{name}_g"), getattr(theirs, name)):
        scaled.set_value(2 * scaled.numpy())
    assert_same(Net(ours)(x), Net(theirs)(x))


@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [("GRU", {}, 108), ("GRU", {"direction": "bidirect"}, 216), ("LSTM", {"proj_size": 2}, 120)],
)
def test_the_summary_counts_the_parameters(kind, options, count):
    if IS_PADDLE_2 and "proj_size" in options:
        pytest.skip("Paddle 2.6's LSTM has no proj_size")
    net = paddle.nn.Sequential(getattr(nn, kind)(3, 4, **options))
    assert paddle.summary(net, (2, 5, 3))["total_params"] == count


@each_kind
def test_quantisation_aware_training(kind):
    x, results = tokens(kind), []
    for net in map(Net, pair(kind, 4, 6)):
        ImperativeQuantAware().quantize(net)
        results.append(net(x))
    assert_same(*results)


@each_layer
def test_paddles_other_forms_of_arguments(kind):
    ours, theirs = pair(kind, 4, 6, 2, time_major=None)
    x, lengths = tokens(kind), paddle.to_tensor([2, 5, 3])
    assert_same(ours(x, None, lengths.unsqueeze(1)), theirs(x, None, lengths))
    assert_same(ours[0](x), theirs[0](x))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "direction": "bidirect"}),
        ("LSTM", {"proj_size": 3}),
        ("LSTM_fullc", {}),
        ("GRU", {"bias_ih_attr": False}),
        ("GRU", {}),
        ("LSTMCell", {}),
        ("GRUCell", {}),
    ],
)
@pytest.mark.parametrize("full_graph", [False, True], ids=["default_tracer", "ast"])
def test_to_static_makes_one_graph(kind, options, full_graph):
    lengths = [] if "Cell" in kind else [paddle.to_tensor([2, 5, 3])]

    class Whole(Net):
        def forward(self, x, lengths):
            return self.rnn(x, self.rnn(x)[1], *lengths)[0]

    if not full_graph:
        Whole.forward = check_no_breakgraph(Whole.forward)
    net, x = Whole(getattr(nn, kind)(4, 6, **options)), tokens(kind)
    expected = outputs_and_grads(net, x, lengths)
    net = paddle.jit.to_static(net, full_graph=full_graph)
    assert_same(outputs_and_grads(net, x, lengths), expected)
    assert full_graph or OpcodeExecutorCache().translate_count == 1


@each_cell
def test_a_cell_in_paddles_loop_is_saved(kind, tmp_path):
    layer, x = Net(paddle.nn.RNN(getattr(nn, kind)(4, 6))), tensor(3, 5, 4)
    expected = layer(x).numpy()
    layer.eval()
    paddle.jit.save(layer, str(tmp_path / "model"), [paddle.static.InputSpec([-1, 5, 4], name="x")])
    assert_close(paddle.jit.load(str(tmp_path / "model"))(x).numpy(), expected, 1e-5)


@each_kind
def test_a_carried_state_does_not_stall_under_autocast(kind):
    layer = getattr(nn, kind)(1, 1)
    for parameter in layer.parameters():
        parameter.set_value(0 * parameter)
    layer.parameters()[2].set_value(np.float32([-6, 12, 5, 5] if "LSTM" in kind else [0, 7, 5]))
    x, state = paddle.zeros([1, 1] if "Cell" in kind else [1, 1, 1]), None
    with paddle.no_grad(), autocast_on_any_device():
        for _ in range(800):
            _, state = layer(x, state)
    state = state[1] if "LSTM" in kind else state
    assert state.dtype == paddle.float32
    assert state.item() == pytest.approx(1.973 if "LSTM" in kind else 0.5177, abs=1e-3)


@each_kind
def test_a_state_that_is_carried_without_detach_names_retain_graph(kind):
    layer, x, state = getattr(nn, kind)(4, 6), tokens(kind), None
    y, state = layer(x, state)
    y.sum().backward()
    y, state = layer(x, state)
    with pytest.raises((ValueError, RuntimeError, OSError), match="retain_graph"):
        y.sum().backward()


@pytest.mark.skipif(IS_PADDLE_2, reason="Paddle 2.6's LSTM has no proj_size")
def test_a_projected_cell_equals_paddles():
    ours, theirs = pair("LSTMCell", 4, 6, proj_size=2)
    x, state = tensor(3, 4), (tensor(3, 2), tensor(3, 6))
    assert_same(outputs_and_grads(ours, x, state), outputs_and_grads(theirs, x, state))
