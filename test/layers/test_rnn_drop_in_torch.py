"""Code that is written for PyTorch's recurrent layers and cells works on SeqFuse's."""

import copy
import io
import pickle

import pytest
import runners

torch = runners.require_host("torch")

from torch.nn.utils import parametrizations, prune  # noqa: E402
from torch.nn.utils.rnn import pack_padded_sequence  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from seqfuse.torch import nn  # noqa: E402

pytestmark = pytest.mark.runners(hosts=["torch"], modes=["eager"])
on_the_cpu = pytest.mark.runners(hosts=["torch"], devices=["cpu"])
on_the_gpu = pytest.mark.runners(hosts=["torch"], devices=["gpu"])
each_layer = pytest.mark.parametrize("kind", ["LSTM", "GRU"])
each_cell = pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
each_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell"])


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def pair(kind, *arguments, **options):
    """Ours and PyTorch's, with the first values that one seed gives each."""
    layers = []
    for library in (nn, torch.nn):
        torch.manual_seed(0)
        layers.append(getattr(library, kind)(*arguments, **options))
    return layers


def tokens(kind, device="cpu", width=4):
    return torch.randn((3, width) if "Cell" in kind else (5, 3, width), device=device)


def assert_same(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def error_of(actual, exact):
    return float((actual.detach().cpu() - exact.detach()).norm() / exact.detach().norm())


def runs_seqfuse(function, *arguments):
    with runners.torch_runner.RecordCalls() as recorded:
        function(*arguments)
    return bool(recorded.calls)


class Net(torch.nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


@each_kind
def test_it_looks_like_pytorchs(kind):
    ours, theirs = pair(kind, 4, 6, bias=False)
    assert isinstance(ours, type(theirs))
    assert type(ours) in {type(theirs)}
    assert repr(ours) == repr(theirs)
    assert set(vars(ours)) >= set(vars(theirs))
    assert_same(ours.state_dict(), theirs.state_dict(), 0)
    assert repr(getattr(nn, kind)(4, 6, precision="bf16")) == f"{kind}(4, 6, precision='bf16')"


def test_a_further_subclass_passes_for_nothing():
    assert nn.LSTM_fullc not in {torch.nn.LSTM, nn.LSTM, None}


@each_cell
@pytest.mark.parametrize("batch", [(), (1,), (7,), (200,)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_cell_equals_pytorchs(eager, kind, batch, bias):
    ours, theirs = pair(kind, 12, 20, bias)
    x = torch.randn(4, *batch, 12)

    def run(cell, x):
        state = None
        for token in x.requires_grad_():
            state = cell(token, state)
        loss = sum(each.sin().sum() for each in tree_leaves(state))
        return [*tree_leaves(state), *torch.autograd.grad(loss, [x, *cell.parameters()])]

    results = run(ours.to(eager.place), x.to(eager.place)), run(theirs.double(), x.double())
    assert max(map(error_of, *results)) < 1e-5
    assert runs_seqfuse(ours, x[0].to(eager.place))


@each_kind
@pytest.mark.parametrize(
    "change", ["weight_norm", "spectral_norm", "prune", "assign", "tie", "functional_call"]
)
def test_a_replaced_weight_is_used(eager, kind, change):
    name, x = "weight_hh" + "_l0" * ("Cell" not in kind), tokens(kind, eager.place, 6)
    results = []
    for layer in pair(kind, 6, 6, device=eager.place):
        run, weight = layer, getattr(layer, name)
        if change == "weight_norm":
            parametrizations.weight_norm(layer, name).parametrizations[name].original0.data *= 2
        elif change == "spectral_norm":
            torch.manual_seed(0)
            parametrizations.spectral_norm(layer, name)
        elif change == "prune":
            prune.l1_unstructured(layer, name, 0.5)
        elif change == "assign":
            setattr(layer, name, torch.nn.Parameter(2 * weight.detach()))
        elif change == "tie":
            setattr(layer, name, getattr(layer, name.replace("hh", "ih")))
        else:

            def run(*arguments, layer=layer, weight=weight):
                return torch.func.functional_call(layer, {name: 2 * weight}, arguments)

        first = run(x)
        y = run(x, first if "Cell" in kind else first[1])[0]
        results.append([y, *torch.autograd.grad(y.sum(), list(layer.parameters()))])
    assert_same(*results, 1e-4)


@each_kind
@on_the_cpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_dynamic_quantisation(eager, kind):
    ours, theirs = (torch.ao.quantization.quantize_dynamic(Net(x)) for x in pair(kind, 4, 6))
    assert type(ours.rnn) is type(theirs.rnn)
    x = tokens(kind)
    assert_same(ours(x), theirs(x), 0)


@each_kind
def test_flops_are_counted(eager, kind):
    layer, x = getattr(nn, kind)(4, 6, device=eager.place), tokens(kind, eager.place)
    forward = 2 * x[..., 0].numel() * (4 if "LSTM" in kind else 3) * 6 * (4 + 6)
    with FlopCounterMode(display=False) as counter:
        y = layer(x)[0]
        assert counter.get_total_flops() == forward
        y.sum().backward()
    assert counter.get_total_flops() == 3 * forward


@each_layer
@pytest.mark.parametrize("form", ["plain", "batch_first", "packed"])
def test_results_can_be_changed_in_place(eager, kind, form):
    ours, theirs = pair(kind, 4, 6, batch_first=form == "batch_first")
    x = tokens(kind)

    def gradients(layer, x, relu):
        y, state = layer(pack_padded_sequence(x, [5, 4, 1]) if form == "packed" else x)
        relu(y.data if form == "packed" else y).square().sum().backward()
        assert not any(each.detach_().requires_grad for each in tree_leaves(state))
        return [parameter.grad.cpu() for parameter in layer.parameters()]

    actual = gradients(ours.to(eager.place), x.to(eager.place), torch.relu_)
    assert_same(actual, gradients(theirs, x, torch.relu))


@each_kind
def test_copies_and_pickles(kind):
    layer, x = getattr(nn, kind)(4, 6, precision="fp32"), tokens(kind)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(twin) is type(layer)
        assert twin.precision == "fp32"
        assert_same(twin(x), layer(x), 0)


@each_kind
@pytest.mark.parametrize("tool", ["trace", "script", "fx", "export", "compile"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_graph_tools(eager, kind, tool):
    options = {} if "Cell" in kind else {"num_layers": 2, "bidirectional": True}
    ours, theirs = (Net(x) for x in pair(kind, 4, 6, **options, device=eager.place))
    x = tokens(kind, eager.place)
    if tool in ("trace", "script"):
        graph, file = (
            torch.jit.trace(ours, x) if tool == "trace" else torch.jit.script(ours),
            io.BytesIO(),
        )
        torch.jit.save(graph, file)
        graph = torch.jit.load(io.BytesIO(file.getvalue()))
        x = x[:2]
    elif tool == "fx":
        ours.rnn.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],))
        theirs.rnn.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],))
        graph = torch.fx.symbolic_trace(ours)
    elif tool == "export":
        graph = torch.export.export(ours, (x,)).module()
    else:
        torch.compiler.reset()
        graph = torch.compile(ours, fullgraph=True, backend="aot_eager")
    x.requires_grad_()
    results = [[y, *torch.autograd.grad(y.sum(), x)] for y in (graph(x), theirs(x))]
    assert_same(*results, 1e-4)
    assert runs_seqfuse(ours, x)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("whole", [False, True], ids=["layer", "model"])
def test_a_compiled_model_may_change_y_in_place(eager, backend, whole):
    x, results = tokens("GRU", eager.place).requires_grad_(), []
    for inplace, layer in zip([True, False], pair("GRU", 4, 6, device=eager.place), strict=True):
        torch.compiler.reset()
        net = Net(layer) if whole else torch.compile(Net(layer), backend=backend)
        model = torch.nn.Sequential(net, torch.nn.ReLU(inplace))
        y = (torch.compile(model, backend=backend) if whole else model)(x)
        results.append(torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]))
    assert_same(*results, 1e-4)


@each_kind
@on_the_cpu
@pytest.mark.filterwarnings("ignore:.*runs in the framework's own ops")
def test_second_derivatives(eager, kind):
    x, results = tokens(kind, width=6).double().requires_grad_(), []
    for layer in pair(kind, 6, 6, dtype=torch.float64):
        state = x if "Cell" in kind else x[:1]
        y = layer(x, (state, state) if "LSTM" in kind else state)[0]
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()]))
    assert_same(*results, 1e-9)


@each_kind
@pytest.mark.filterwarnings("ignore:.*runs in the framework's own ops")
def test_vectorised_jacobians_and_hessians(kind):
    x, functional = tokens(kind, width=6).double(), torch.autograd.functional

    def derivatives(layer):
        jacobian = functional.jacobian(lambda x: layer(x)[0], x, vectorize=True)
        return jacobian, functional.hessian(lambda x: layer(x)[0].sin().sum(), x, vectorize=True)

    assert_same(*map(derivatives, pair(kind, 6, 6, dtype=torch.float64)), 1e-9)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_layer_has_the_latest_weights_and_checks_its_input():
    layer, x = nn.LSTM(4, 6), tokens("LSTM")
    layer._parameters["weight_hh_l0"] = torch.nn.Parameter(torch.ones(24, 6))  # as loaders do
    scripted = torch.jit.script(layer)
    assert_same(scripted(x), layer(x))
    for arguments in [(x[..., :3],), (x, (torch.ones(1, 1, 6), torch.ones(1, 1, 6)))]:
        with pytest.raises(torch.jit.Error, match="Expected"):
            scripted(*arguments)


def test_compiling_pytorchs_own_layers_is_unchanged():
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(Net(torch.nn.GRU(4, 6)), fullgraph=True, backend="eager")(tokens("GRU"))


@pytest.mark.parametrize(("kind", "options"), [("LSTM", {"proj_size": 2}), ("GRU", {})])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:LSTM with projections")
def test_a_scripted_model_takes_states_and_packed_batches(kind, options):
    class Twice(Net):
        def forward(self, x, lengths):
            _, state = self.rnn(x)
            packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            y, state = self.rnn(packed, state)
            return y.data, state, self.rnn(x[0])

    ours, theirs = pair(kind, 4, 6, 2, batch_first=True, bidirectional=True, **options)
    x, lengths = torch.randn(3, 5, 4), torch.tensor([2, 5, 3])
    assert_same(torch.jit.script(Twice(ours))(x, lengths), Twice(theirs)(x, lengths))
    assert_same(torch.jit.script(ours)(x), theirs(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_what_pytorch_lacks_is_traced_as_seqfuses_op(eager):
    layer = nn.LSTM_fullc(4, 6, device=eager.place)

    class Ragged(Net):
        def forward(self, x, lengths):
            return self.rnn(x, None, lengths)

    x, lengths = tokens("LSTM", eager.place), torch.tensor([2, 5, 3], device=eager.place)
    traced = torch.jit.trace(Ragged(layer), (x, lengths))
    assert_same(traced(x[:4], lengths - 1), layer(x[:4], None, lengths - 1))


@each_kind
@pytest.mark.parametrize("fault", ["width", "batch", "axes", "dtype", "steps"])
def test_bad_input_raises_what_pytorch_raises(kind, fault):
    ours, theirs = pair(kind, 4, 6)
    x = tokens(kind)
    state = theirs(x) if "Cell" in kind else theirs(x)[1]
    arguments = {
        "width": (x[..., :3],),
        "batch": (x, tree_map(lambda each: each[..., :1, :], state)),
        "axes": (x[None, None],),
        "dtype": (x.double(),),
        "steps": (x, x) if "Cell" in kind else (x[:0],),
    }[fault]
    if fault == "steps" and kind == "LSTMCell":
        arguments = (x, (x, x))
    with pytest.raises((RuntimeError, ValueError)) as raised:
        theirs(*arguments)
    with pytest.raises(raised.type):
        ours(*arguments)


@each_kind
def test_weights_on_the_meta_device_are_named(kind):
    with pytest.raises(ValueError, match=r"weight_ih(_0)? must be on cpu like x, but is on meta"):
        getattr(nn, kind)(4, 6, device="meta")(tokens(kind))


@each_kind
def test_float64_runs_on_any_device(eager, kind):
    ours, theirs = pair(kind, 4, 6, device=eager.place, dtype=torch.float64)
    x = tokens(kind, eager.place).double()
    assert_same(ours(x), theirs(x), 1e-12)


@each_kind
@on_the_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_default_precision_follows_pytorchs_switch(eager, kind, compiled, monkeypatch):
    ours, theirs = pair(kind, 256, 256)
    x = tokens(kind, width=256)
    exact, ours = Net(theirs.double())(x.double()), Net(ours.cuda())
    torch.compiler.reset()
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    switch = torch.backends.cuda.matmul if "Cell" in kind else torch.backends.cudnn
    for allowed in (True, False):
        monkeypatch.setattr(switch, "allow_tf32", allowed)
        assert (error_of(run(x.cuda()), exact) > 1e-5) == allowed


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell"])
@pytest.mark.parametrize("given", [False, True], ids=["from_none", "from_float32"])
def test_a_carried_state_does_not_stall_under_autocast(eager, kind, given):
    layer = getattr(nn, kind)(1, 1, device=eager.place).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    biases = [-6.0, 12, 5, 5] if "LSTM" in kind else [0.0, 7, 5]
    list(layer.parameters())[2].copy_(torch.tensor(biases))
    x = torch.zeros((1, 1) if "Cell" in kind else (1, 1, 1), device=eager.place)
    state = ((x, x) if "LSTM" in kind else x) if given else None
    with torch.autocast(eager.place, torch.bfloat16):
        for _ in range(800):
            state = layer(x, state) if "Cell" in kind else layer(x, state)[1]
    state = state[1] if "LSTM" in kind else state
    assert state.dtype == torch.float32
    assert float(state) == pytest.approx(1.973 if "LSTM" in kind else 0.5177, abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "gate", "bias"),
    [("GRU", 1, 7), ("LSTM", 1, 7), ("GRU", 0, 7), ("LSTM", 0, 7), ("LSTM", 3, 7), ("LSTM", 2, 3)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gate_near_one_gets_its_gradient(eager, kind, gate, bias, dtype):
    ours, theirs = pair(kind, 16, 32, dtype=dtype)
    rows = slice(32 * gate, 32 * gate + 32)
    ours.bias_ih_l0.data[rows] += bias
    theirs.load_state_dict(ours.state_dict())
    x, seed = torch.randn(1000, 4, 16).to(dtype), torch.randn(1000, 4, 32).to(dtype)

    def gradients(layer, place, dtype):
        y = layer.to(place, dtype)(x.to(place, dtype))[0]
        return torch.autograd.grad(y, list(layer.parameters()), seed.to(place, dtype))

    results = gradients(ours, eager.place, dtype), gradients(theirs, "cpu", torch.float64)
    for actual, exact in zip(*results, strict=True):
        assert error_of(actual, exact) < 1e-2
        assert error_of(actual[rows], exact[rows]) < 1e-2
