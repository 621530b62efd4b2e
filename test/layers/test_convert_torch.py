"""seqfuse.convert and seqfuse.revert on PyTorch models."""

import abc
import copy
import io
import logging
import pickle

import pytest
import runners

torch = runners.require_host("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, rnn  # noqa: E402

import seqfuse  # noqa: E402
from seqfuse.torch import nn as fused  # noqa: E402

pytestmark = pytest.mark.runners(hosts=["torch"], modes=["eager"])


class Translator(nn.Module):
    """An encoder of packed sequences, and a decoder of two cells."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 8)
        self.encoder = nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True)
        self.summary = nn.GRU(12, 6, batch_first=True)
        self.cells = nn.ModuleList([nn.LSTMCell(6, 6), nn.GRUCell(6, 6)])
        self.head = nn.Linear(6, 20)

    def forward(self, words, lengths):
        self.encoder.flatten_parameters()
        x = rnn.pack_padded_sequence(self.embedding(words), lengths, True, enforce_sorted=False)
        y, (h, c) = self.encoder(x)
        first, second, outputs = (h[-1], c[-1]), self.summary(y)[1][0], []
        for _ in range(3):
            first = self.cells[0](second, first)
            second = self.cells[1](first[0], second)
            outputs.append(self.head(second))
        return torch.stack(outputs, 1)


class Initialised(nn.GRU):
    """A program's own subclass, which leaves `forward` alone."""

    def __init__(self, size):
        super().__init__(size, size)

    def width(self):
        return self.hidden_size


@pytest.fixture(autouse=True)
def seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def batch(place="cpu"):
    return torch.randint(20, (4, 7), device=place), torch.tensor([7, 6, 3, 1])


def count_fused(model):
    kinds = fused.LSTM, fused.GRU, fused.LSTMCell, fused.GRUCell
    return sum(isinstance(layer, kinds) for layer in model.modules())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_trains_like_the_original(eager, compiled):
    original = Translator().to(eager.place)
    model = copy.deepcopy(original).to(eager.place)
    optimisers = [torch.optim.SGD(x.parameters(), 0.5, momentum=0.9) for x in (model, original)]
    parameters, text = list(model.parameters()), repr(model)
    assert seqfuse.convert(model) is model
    assert count_fused(model) == 4
    assert [id(each) for each in model.parameters()] == [id(each) for each in parameters]
    assert repr(model) == text

    torch.compiler.reset()
    words, lengths = batch(eager.place)
    runs = torch.compile(model) if compiled else model, original
    for _ in range(5):
        for run, optimiser in zip(runs, optimisers, strict=True):
            optimiser.zero_grad()
            nn.functional.cross_entropy(run(words, lengths).mT, words[:, :3]).backward()
            optimiser.step()
    assert_same(model.state_dict(), original.state_dict())

    file = io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert count_fused(loaded) == 4
    assert seqfuse.revert(model) is model
    assert count_fused(model) == 0
    for each in (loaded, model):
        assert_same(each(words, lengths), original(words, lengths))


@pytest.mark.parametrize("reverted", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_onnx_runtime_gives_the_same_output(reverted, dynamo, tmp_path):
    """Only the older exporter takes packed sequences, and only the newer one these cells."""
    onnxruntime = pytest.importorskip("onnxruntime")

    class Padded(Translator):
        def forward(self, words, lengths):
            y = self.summary(self.encoder(self.embedding(words))[0])[0][:, -1]
            return self.cells[1](self.cells[0](y)[0]) * lengths[:, None]

    class Packed(Translator):
        def forward(self, words, lengths):
            x = rnn.pack_padded_sequence(self.embedding(words), lengths, True)
            return self.summary(self.encoder(x)[0])[1]

    model, inputs = seqfuse.convert((Padded if dynamo else Packed)().eval()), batch()
    expected = model(*inputs)
    model = seqfuse.revert(model) if reverted else model
    names = ["words", "lengths"]
    torch.onnx.export(model, inputs, tmp_path / "model.onnx", input_names=names, dynamo=dynamo)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (output,) = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
    assert_same(torch.tensor(output), expected)


def test_hooks_the_mode_and_other_models_stay():
    model, other, x = nn.GRU(4, 4, 2, dropout=0.5).eval(), nn.GRU(4, 4), torch.randn(5, 2, 4)
    model.register_forward_hook(lambda _, inputs, outputs: 2 * outputs[0])
    expected = model(x)
    assert_same(seqfuse.convert(model)(x), expected)
    assert (count_fused(model), count_fused(other), model.training) == (1, 0, False)


def test_a_subclass_keeps_its_methods_and_can_be_pickled():
    model, x = Initialised(4), torch.randn(5, 2, 4)
    expected = model(x)
    seqfuse.convert(model)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert (count_fused(each), each.width(), repr(each)) == (1, 4, "Initialised(4, 4)")
        assert_same(each(x), expected)
        assert type(seqfuse.revert(copy.deepcopy(each))) is Initialised


@pytest.mark.parametrize("first", ["convert", "parametrise"])
@pytest.mark.parametrize("reverted", [False, True])
def test_a_parametrisation_can_be_removed_afterwards(first, reverted):
    model, x = nn.LSTM(4, 4), torch.randn(5, 2, 4)
    expected = model(x)
    steps = [seqfuse.convert, lambda each: parametrizations.weight_norm(each, "weight_hh_l0")]
    for step in steps if first == "convert" else steps[::-1]:
        step(model)
    model = seqfuse.revert(model) if reverted else model
    assert_same(model(x), expected)
    parametrize.remove_parametrizations(model, "weight_hh_l0")
    assert type(model) is (nn.LSTM if reverted else fused.LSTM)
    assert_same(model(x), expected)


def test_the_log_says_what_was_converted_and_what_was_not(caplog):
    class Doubled(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    class Abstract(nn.GRU, abc.ABC):
        pass

    patched, shared = nn.LSTMCell(4, 4), nn.GRU(4, 4)
    patched.forward = lambda x: x
    dropping = nn.GRU(4, 4)
    dropping.drop_connect = 0.5
    model = nn.Sequential(
        Doubled(4, 4), patched, Abstract(4, 4), shared, nn.Sequential(shared), dropping
    )
    with caplog.at_level(logging.INFO, "seqfuse"):
        seqfuse.convert(model)
    assert [message.removeprefix("seqfuse.convert ") for message in caplog.messages] == [
        "left 0 (Doubled) alone: its class has its own `forward`",
        "left 1 (LSTMCell) alone: its `forward` has been replaced on the layer itself",
        "left 2 (Abstract) alone: its class has the metaclass ABCMeta",
        "converted 3 (GRU)",
        "left 5 (GRU) alone: it has its own `drop_connect`, which means something else in "
        "SeqFuse's layer",
    ]
    assert count_fused(model) == 1


def test_converting_nothing_warns():
    with pytest.warns(UserWarning, match="converted nothing in this RNN"):
        seqfuse.convert(nn.RNN(4, 4))
    with pytest.raises(TypeError, match=r"convert: model must be a .*, but is of type dict"):
        seqfuse.convert({})


def test_revert_leaves_what_pytorch_lacks(caplog):
    model = nn.Sequential(
        fused.LSTM_fullc(4, 4), fused.GRU(4, 4, drop_connect=0.5), fused.GRU(4, 4)
    )
    seqfuse.revert(model)
    assert [count_fused(layer) for layer in model] == [1, 1, 0]
    assert len(caplog.messages) == 2
    assert count_fused(seqfuse.convert(model)) == 3


def test_a_model_of_transformers():
    transformers = pytest.importorskip("transformers")
    config = transformers.EncodecConfig(num_filters=2, hidden_size=8, codebook_size=16)
    model, audio = transformers.EncodecModel(config).eval(), torch.randn(2, 1, 2000)
    expected = model.decoder(model.encoder(audio))
    assert count_fused(seqfuse.convert(model)) == 2
    assert_same(model.decoder(model.encoder(audio)), expected)
