"""seqfuse.convert and seqfuse.revert on Paddle models."""

import copy
import logging

import numpy as np
import pytest
import runners
from op_test import assert_close, normal

paddle = runners.require_host("paddle")

from paddle import nn  # noqa: E402
from paddle.jit.sot.opcode_translator.executor.executor_cache import (  # noqa: E402
    OpcodeExecutorCache,
)
from paddle.static import InputSpec  # noqa: E402
from runners.paddle_runner import IS_PADDLE_2  # noqa: E402

import seqfuse  # noqa: E402
from seqfuse.incubate import nn as fused  # noqa: E402


class CRNN(nn.Layer):
    specs = [InputSpec([-1, 1, 4, 12], name="image")]

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2D(1, 8, (4, 3))
        self.lstm = nn.LSTM(8, 6, 2, "bidirectional")
        self.head = nn.Linear(12, 5)

    def forward(self, image):
        columns = self.convolution(image).tanh().squeeze(2).transpose([0, 2, 1])
        return self.head(self.lstm(columns)[0])

    @staticmethod
    def batch():
        return [np.float32(normal(3, 1, 4, 12))]


class Tagger(nn.Layer):
    specs = [InputSpec([-1, 7], "int64", "words"), InputSpec([-1], "int64", "lengths")]

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.gru = nn.GRU(8, 6, 2, "bidirect")
        self.head = nn.Linear(12, 5)

    def forward(self, words, lengths):
        return self.head(self.gru(self.embedding(words), sequence_length=lengths)[0])

    @staticmethod
    def batch():
        """With unequal lengths, Paddle's own gradients are wrong on the CPU."""
        return [np.arange(21).reshape(3, 7) % 20, np.array([7, 7, 7])]


class Decoder(nn.Layer):
    specs = [InputSpec([-1, 6], name="x")]

    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(6, 6), nn.GRUCell(6, 6)

    def forward(self, x):
        y, first = self.lstm(x)
        y, second = self.gru(y, x)
        y, first = self.lstm(y, first)
        return self.gru(y, second)[0]

    @staticmethod
    def batch():
        return [np.float32(normal(3, 6))]


each_model = pytest.mark.parametrize("Model", [CRNN, Tagger, Decoder])


@pytest.fixture(autouse=True)
def on_the_cpu():
    paddle.set_device("cpu")
    OpcodeExecutorCache().clear()


def make(Model):
    paddle.seed(1)
    return Model()


def count_fused(model):
    kinds = fused.LSTM, fused.GRU, fused.LSTMCell, fused.GRUCell
    return sum(isinstance(layer, kinds) for layer in model.sublayers(include_self=True))


def saves_our_ops(model, specs, folder):
    paddle.jit.save(model, str(folder / "model"), specs)
    program = folder / ("model.pdmodel" if IS_PADDLE_2 else "model.json")
    return b"seqfuse_fused" in program.read_bytes()


@each_model
@pytest.mark.parametrize("mode", ["eager", "to_static"])
def test_a_model_trains_like_the_original(Model, mode, tmp_path):
    model, original = make(Model), make(Model)
    optimisers = [paddle.optimizer.Momentum(0.2, 0.9, x.parameters()) for x in (model, original)]
    before = list(map(id, model.parameters())), list(model.state_dict()), repr(model)
    assert seqfuse.convert(model) is model
    assert count_fused(model) == (2 if Model is Decoder else 1)
    assert (list(map(id, model.parameters())), list(model.state_dict()), repr(model)) == before

    inputs = list(map(paddle.to_tensor, Model.batch()))
    runs = paddle.jit.to_static(model) if mode == "to_static" else model, original
    for _ in range(4):
        for run, optimiser in zip(runs, optimisers, strict=True):
            (run(*inputs) - 1).square().mean().backward()
            optimiser.step(), optimiser.clear_grad()
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        assert_close(ours.numpy(), theirs.numpy(), 1e-4)

    model.eval()
    expected = original(*inputs).numpy()
    assert saves_our_ops(model, Model.specs, tmp_path)
    assert_close(paddle.jit.load(str(tmp_path / "model"))(*inputs).numpy(), expected, 1e-4)
    assert seqfuse.revert(model) is model
    assert count_fused(model) == 0
    assert not saves_our_ops(model, Model.specs, tmp_path)
    assert_close(paddle.jit.load(str(tmp_path / "model"))(*inputs).numpy(), expected, 1e-4)


@each_model
def test_onnx_runtime_gives_the_same_output_after_revert(Model, tmp_path):
    pytest.importorskip("paddle2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    model, arrays = seqfuse.convert(make(Model)), Model.batch()
    model.eval()
    expected = model(*map(paddle.to_tensor, arrays)).numpy()
    paddle.onnx.export(seqfuse.revert(model), str(tmp_path / "model"), Model.specs, 13)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    given = {spec.name: x for spec, x in zip(Model.specs, arrays, strict=True)}
    (output,) = session.run(None, {x.name: given[x.name] for x in session.get_inputs()})
    assert_close(output, expected, 1e-5)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_layer_that_was_built_as_seqfuses_reverts_too(kind):
    layer, x = getattr(fused, kind)(4, 6, 2, "bidirect"), paddle.randn([3, 5, 4])
    lengths = paddle.to_tensor([2, 5, 3])
    expected = layer(x, None, lengths)[0].numpy()
    assert count_fused(seqfuse.revert(layer)) == 0
    assert_close(layer(x, None, lengths)[0].numpy(), expected, 1e-5)


@pytest.mark.skipif(IS_PADDLE_2, reason="Paddle 2.6's LSTM has no proj_size")
@pytest.mark.parametrize("lengths", [None, [2, 5, 3]])
def test_a_projected_layer_keeps_its_results_in_the_padding_too(lengths):
    layer, x = nn.LSTM(4, 6, 2, "bidirect", proj_size=3), paddle.randn([3, 5, 4])
    arguments = x, None, lengths and paddle.to_tensor(lengths)
    expected = layer(*arguments)[0].numpy()
    assert count_fused(seqfuse.convert(layer)) == 1
    assert_close(layer(*arguments)[0].numpy(), expected, 1e-5)


def test_a_reparametrised_layer_reverts_once_it_is_plain_again(caplog):
    layer, x = seqfuse.convert(nn.LSTM(4, 6, 2)), paddle.randn([3, 5, 4])
    nn.utils.weight_norm(layer, "weight_hh_l0")
    layer.weight_hh_l0_g.set_value(2 * layer.weight_hh_l0_g.numpy())
    expected = layer(x)[0].numpy()
    assert count_fused(seqfuse.revert(layer)) == 1
    assert "needs weight_hh_l0 as a parameter" in caplog.text
    nn.utils.remove_weight_norm(layer, "weight_hh_l0")
    assert count_fused(seqfuse.revert(layer)) == 0
    assert_close(layer(x)[0].numpy(), expected, 1e-5)


def test_a_subclass_keeps_its_methods_hooks_and_mode():
    class Square(nn.GRU):
        def __init__(self, size):
            super().__init__(size, size, 2, dropout=0.5)
            self.extra = self.create_parameter([1])

    model, x = Square(4), paddle.randn([3, 5, 4])
    model.eval()
    model.register_forward_post_hook(lambda _, inputs, outputs: 2 * outputs[0])
    expected = model(x).numpy()
    for each in (seqfuse.convert(model), copy.deepcopy(model)):
        assert (isinstance(each, Square), count_fused(each)) == (True, 1)
        assert_close(each(x).numpy(), expected, 1e-5)
    assert type(seqfuse.revert(model)) is Square


def test_the_log_says_what_was_converted_and_what_was_not(caplog):
    class Doubled(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    rectified, stale = nn.GRUCell(4, 4), nn.LSTM(4, 4)
    rectified._activation = nn.functional.relu
    stale.weight_hh_l0 = paddle.create_parameter([16, 4], "float32")
    model = nn.LayerList([Doubled(4, 4), rectified, stale, nn.RNN(nn.LSTMCell(4, 4))])
    with caplog.at_level(logging.INFO, "seqfuse"):
        seqfuse.convert(model)
    assert [message.removeprefix("seqfuse.convert ") for message in caplog.messages] == [
        "left 0 (Doubled) alone: its class has its own `forward`",
        "left 1 (GRUCell) alone: it has other activations",
        "left 2 (LSTM) alone: a weight is missing, or was replaced without `flatten_parameters`",
        "converted 3.cell (LSTMCell)",
    ]
    with pytest.warns(UserWarning, match="converted nothing in this SimpleRNN"):
        seqfuse.convert(nn.SimpleRNN(4, 4))
