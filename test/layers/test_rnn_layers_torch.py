"""The PyTorch layers against PyTorch's own, which on the GPU are cuDNN's."""

import copy
import itertools
import random

import pytest
import rnn_cases
import runners
from op_test import TOLERANCES, assert_close
from reference import rnn

torch = runners.require_host("torch")

from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

import seqfuse  # noqa: E402
from seqfuse.torch import nn  # noqa: E402
from seqfuse.torch.functional import _ops  # noqa: E402

pytestmark = pytest.mark.runners(hosts=["torch"], modes=["eager"])
on_the_gpu = pytest.mark.runners(hosts=["torch"], devices=["gpu"])
SKEWED = [1, 2, 3, 5] * 20 + [9, 20, 21, 90]  # every device cuts its recurrence into spans
each_cell = pytest.mark.parametrize("cell", ["LSTM", "GRU"])


@pytest.fixture(autouse=True)
def exact_cudnn(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def pair(cell, *arguments, precision="fp32", **options):
    theirs = getattr(torch.nn, cell)(*arguments, **options)
    ours = getattr(nn, cell)(*arguments, **options, precision=precision)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours, theirs


def outputs_and_grads(layer, x, states=None, pack=lambda x: x, scale=1):
    y, *rest = layer(pack(x), states)
    outputs = [y.data if isinstance(y, PackedSequence) else y, *tree_leaves(rest)]
    waves = [torch.arange(y.numel(), device=y.device).sin().view(y.shape) for y in outputs]
    seeds = [(scale * wave).to(x.dtype) for wave in waves]
    sources = [x, *([] if states is None else tree_leaves(states)), *layer.parameters()]
    return [each.detach() for each in (*outputs, *torch.autograd.grad(outputs, sources, seeds))]


def assert_same(actual, expected, tolerance=1e-5):
    for index, both in enumerate(zip(actual, expected, strict=True)):
        assert_close(*(each.cpu().double().numpy() for each in both), tolerance, f"result {index}")


@pytest.mark.parametrize(("cell", "proj_size"), [("LSTM", 0), ("LSTM", 3), ("GRU", 0)])
@pytest.mark.parametrize("form", ["time_major", "batch_first", "unbatched", "packed", "sorted"])
def test_outputs_and_gradients_equal_pytorchs(eager, cell, proj_size, form):
    def randn(*shape):
        shape = shape[::2] if form == "unbatched" else shape
        return torch.randn(shape, device=eager.place, requires_grad=True)

    def pack(x):
        lengths = {"packed": [2, 5, 3], "sorted": [5, 3, 3]}.get(form)
        return pack_padded_sequence(x, lengths, enforce_sorted=form == "sorted") if lengths else x

    for layers, bidirectional, bias in itertools.product([1, 3], [False, True], [False, True]):
        options = {"device": eager.place, **({"proj_size": proj_size} if proj_size else {})}
        ours, theirs = pair(
            cell, 4, 6, layers, bias, form == "batch_first", 0, bidirectional, **options
        )
        count = layers * (1 + bidirectional)
        h = randn(count, 3, proj_size or 6)
        states = h if cell == "GRU" else (h, randn(count, 3, 6))
        x = randn(3, 5, 4) if form == "batch_first" else randn(5, 3, 4)
        # cuDNN's own float32 LSTM can be further off than the tolerance, so it runs in float64.
        wide = tree_map(torch.Tensor.double, (x, states))
        expected = outputs_and_grads(theirs.double(), *wide, pack)
        assert_same(outputs_and_grads(ours, x, states, pack), expected)


def packer(lengths):
    return lambda x: pack_padded_sequence(x, lengths, enforce_sorted=False)


@pytest.mark.parametrize(("cell", "proj_size"), [("LSTM", 0), ("LSTM", 3), ("GRU", 0)])
@pytest.mark.parametrize("fallback", [False, True], ids=["kernels", "fallback"])
def test_packed_batches_equal_pytorchs(eager, cell, proj_size, fallback):
    generator = random.Random(0)
    options = {"device": eager.place, **({"proj_size": proj_size} if proj_size else {})}
    ours, theirs = pair(cell, 4, 6, 2, bidirectional=True, **options)
    batches = [generator.choices([1, 2, 3, 4, 7, 8, 15], k=count) for count in (1, 2, 7, 40)]
    batches += [[1, 1, 1], [4, 4], *([] if fallback else [SKEWED, list(range(1, 70))])]
    for lengths, has_states in itertools.product(batches, [False, True]):
        batch_size = len(lengths)
        x, h, c = (
            torch.randn(outer, batch_size, inner, device=eager.place, requires_grad=True)
            for outer, inner in [(max(lengths), 4), (4, proj_size or 6), (4, 6)]
        )
        states = (h if cell == "GRU" else (h, c)) if has_states else None
        wide = tree_map(lambda each: None if each is None else each.double(), (x, states))
        expected = outputs_and_grads(theirs.double(), *wide, packer(lengths))
        with seqfuse.force_fallback(fallback):
            assert_same(outputs_and_grads(ours, x, states, packer(lengths)), expected)


@each_cell
@on_the_gpu
@pytest.mark.parametrize(
    ("path", "dtype", "precision", "hidden"),
    [
        ("cluster", "bfloat16", "tf32", 300),
        ("cluster", "float32", "tf32", 128),
        ("grid", "float16", "tf32", 301),
        ("slim", "bfloat16", "tf32", 650),
        ("bulk", "float32", "tf32", 650),
        ("stepwise", "float16", "tf32", 650),
        ("grid", "float32", "fp32", 1301),
        ("narrow", "float32", "tf32", 128),
        ("narrow", "bfloat16", "tf32", 50),
    ],
)
def test_each_kernel_on_a_packed_batch(eager, cell, path, dtype, precision, hidden, monkeypatch):
    rnn_cases.require_h100()
    rnn_cases.force_kernel(monkeypatch, path)
    options = {"device": "cuda", "dtype": getattr(torch, dtype)}
    ours, theirs = pair(cell, 130, hidden, bidirectional=True, precision=precision, **options)
    # Just skewed enough for CutCost to make two spans. racecheck's use of the host's memory grows
    # with a launch's steps, so they are few.
    pairs, longest = (94, 24) if hidden < 650 else (44, 12) if hidden == 650 else (14, 12)
    lengths = [1, 2] * pairs + [3, 7, 8, longest]
    x, h, c = (
        torch.randn(outer, len(lengths), inner, **options, requires_grad=True)
        for outer, inner in [(max(lengths), 130), (2, hidden), (2, hidden)]
    )
    states = h if cell == "GRU" else (h, c)
    # The reference runs on the CPU, so that racecheck need not follow cuDNN's many launches.
    wide = tree_map(lambda each: each.cpu().double(), (x, states))
    assert_same(
        outputs_and_grads(ours, x, states, packer(lengths)),
        outputs_and_grads(theirs.cpu().double(), *wide, packer(lengths)),
        rnn_cases.PRECISION_TOLERANCES[precision] if dtype == "float32" else TOLERANCES[dtype],
    )


@pytest.mark.parametrize("mode", ["plain", "autocast", "drop_connect", "compiled"])
def test_a_packed_batch_equals_a_padded_one(eager, mode):
    layer = nn.LSTM_fullc(4, 6, 2, bidirectional=True, device=eager.place, precision="fp32")
    layer.drop_connect = 0.5 if mode == "drop_connect" else 0
    packed_layer = torch.compile(layer, backend="aot_eager") if mode == "compiled" else layer
    lengths = [3, 11, 1, 6, 2]
    x, pack = torch.randn(11, 5, 4, device=eager.place, requires_grad=True), packer(lengths)
    states = tuple(torch.randn(4, 5, 6, device=eager.place, requires_grad=True) for _ in "hc")

    def padded_layer(x, states):
        y, *rest = layer(x, states, torch.tensor(lengths))
        return pack(y), *rest

    padded_layer.parameters = packed_layer.parameters
    results = []
    for each, prepare in [(packed_layer, pack), (padded_layer, lambda x: x)]:
        torch.manual_seed(0)
        with torch.autocast(eager.place, torch.bfloat16, enabled=mode == "autocast"):
            results.append(outputs_and_grads(each, x, states, prepare))
    assert [each.dtype for each in results[0]] == [each.dtype for each in results[1]]
    assert_same(*results, 2e-2 if mode == "autocast" else 1e-5)


@pytest.mark.parametrize("kind", ["GRU", "LSTM_fullc"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("has_states", [False, True])
def test_lengths_on_the_cpu_skip_the_padding(eager, kind, batch_first, has_states, monkeypatch):
    options = {"device": eager.place, "batch_first": batch_first, "precision": "fp32"}
    layer = getattr(nn, kind)(4, 6, 2, bidirectional=True, **options)
    lengths = torch.tensor([3, 0, 11, 1, 6, 0, 3], dtype=torch.int32)
    x = torch.randn((7, 12, 4) if batch_first else (12, 7, 4), device=eager.place).requires_grad_()
    h, c = (torch.randn(4, 7, 6, device=eager.place, requires_grad=True) for _ in range(2))
    states = (h if kind == "GRU" else (h, c)) if has_states else None

    def run(x, states):
        with runners.torch_runner.RecordCalls() as recorded:
            outputs = layer(x, states, lengths)
        tokens.append(recorded.calls[0][1][0].shape[:2].numel())
        assert all(each.is_contiguous() for each in tree_leaves(outputs))
        return outputs

    run.parameters, tokens = layer.parameters, []
    padded = outputs_and_grads(run, x, states)
    monkeypatch.setattr("seqfuse._layers.rnn_padding._COST", {False: 0, True: 0})
    assert_same(outputs_and_grads(run, x, states), padded)
    assert tokens == [7 * 12, 24]
    lengths[0] = 13
    monkeypatch.setenv("SEQFUSE_CHECK", "1")
    with pytest.raises(ValueError, match="sequence_length must be from 0 to seq_len = 12"):
        layer(x, states, lengths)


@each_cell
def test_a_stack_too_deep_for_one_call(eager, cell):
    ours, theirs = pair(cell, 4, 6, 5, bidirectional=True, device=eager.place)
    x = torch.randn(7, 3, 4, device=eager.place, requires_grad=True)
    h, c = (torch.randn(10, 3, 6, device=eager.place, requires_grad=True) for _ in range(2))
    states = h if cell == "GRU" else (h, c)
    assert_same(outputs_and_grads(ours, x, states), outputs_and_grads(theirs, x, states), 2e-5)


def test_a_packed_batch_saves_no_padding(eager):
    packed = packer(SKEWED)(torch.zeros(max(SKEWED), len(SKEWED), 4, device=eager.place))
    rows = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: rows.add(x.shape[:-1]), lambda _: None):
        nn.GRU(4, 6, device=eager.place)(packed)
    assert max(shape.numel() for shape in rows) == sum(SKEWED)


@pytest.mark.parametrize(
    ("packing", "message"),
    [
        ([2, 3, 1], "packing must have pairs of values, but its length is 3"),
        ([2, 2, 1, 3], "packing must have positive steps and batch sizes that never rise"),
        ([0, 7], "packing must have positive steps"),
        ([2**62, 4], r"packing must describe fewer than 2\^31 tokens"),
        ([2, 3], r"x must be .*tokens = 6 \(from packing\)"),
    ],
)
def test_the_op_checks_its_packing(eager, packing, message):
    x, weight = (torch.zeros(shape, device=eager.place) for shape in [(1, 7, 2), (6, 2)])
    with pytest.raises(ValueError, match=f"fused_gru: {message}"):
        _ops.fused_gru(x, weight, weight, packing=packing)


@pytest.mark.parametrize(
    ("data", "sizes", "state", "message"),
    [
        ((5, 4), [2, 3], None, "batch_sizes must be positive and never rise"),
        ((3, 4), [3, 0], None, "batch_sizes must be positive and never rise"),
        ((6, 4), [3, 2], None, r"data must be .* = \[5, 4\], but its shape is \[6, 4\]"),
        ((5,), [3, 2], None, r"data must be .* = \[5, 4\], but its shape is \[5\]"),
        ((5, 4), [3, 2], (1, 4, 6), r"batch_size = 3, size\], but its shape is \[1, 4, 6\]"),
        ((5, 4), [3, 2], (3, 6), r"batch_size = 3, size\], but its shape is \[3, 6\]"),
    ],
)
def test_a_bad_packed_batch(eager, data, sizes, state, message):
    packed = PackedSequence(torch.zeros(data, device=eager.place), torch.tensor(sizes))
    with pytest.raises(ValueError, match=message):
        nn.GRU(4, 6, device=eager.place)(packed, state and torch.zeros(state, device=eager.place))


@each_cell
@pytest.mark.runners(hosts=["torch"], devices=["cpu"])
def test_the_reference_is_pytorchs(eager, cell):
    case = rnn_cases.make_case(cell.lower(), (3, 5, 4, 6), rnn_cases.BIASES)
    layer = getattr(torch.nn, cell)(4, 6, batch_first=True, dtype=torch.float64)
    layer.load_state_dict({f"{k}_l0": torch.tensor(v) for k, v in case.inputs.items() if k != "x"})
    y = getattr(rnn, f"fused_{cell.lower()}")(**case.inputs)[0][0]
    assert_close(y, layer(torch.tensor(case.inputs["x"]))[0].detach().numpy(), 1e-12)


@pytest.mark.parametrize("cell", ["LSTM_fullc", "GRU"])
def test_compiled_and_under_autocast(eager, cell):
    layer = getattr(nn, cell)(4, 6, 2, bidirectional=True, device=eager.place)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 7):
        x = torch.randn(length, 3, 4, device=eager.place, requires_grad=True)
        assert_same(outputs_and_grads(compiled, x), outputs_and_grads(layer, x), 1e-6)
    with torch.autocast(eager.place, torch.bfloat16):
        y = layer(x)[0]
    assert y.dtype == torch.bfloat16
    assert_same([y.detach()], [layer(x)[0].detach()], 2e-2)


@each_cell
def test_backward_after_eval_has_no_dropout(eager, cell):
    ours, theirs = pair(cell, 4, 6, 2, device=eager.place)
    ours.dropout = ours.drop_connect = 0.5
    x = torch.randn(5, 3, 4, device=eager.place, requires_grad=True)
    assert not torch.allclose(ours(x)[0], theirs(x)[0], atol=1e-3)
    assert_same(outputs_and_grads(ours.eval(), x), outputs_and_grads(theirs, x))


@each_cell
@on_the_gpu
@pytest.mark.parametrize("mode", ["fp32", "tf32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("weight_scale", "grad_scale"), [(6, 1), (1e-4, 1), (1, 1e-8)], ids=["large", "tiny", "faint"]
)
def test_no_row_is_twice_as_far_off_as_cudnns(eager, cell, mode, weight_scale, grad_scale):
    """Over 8 steps, since large weights are chaotic. A row is all that belongs to one sequence."""
    torch.backends.cudnn.allow_tf32 = mode == "tf32"
    options = {"device": "cuda", "dtype": getattr(torch, mode, torch.float32)}
    ours, theirs = pair(cell, 512, 512, precision="fp32" if mode == "fp32" else "tf32", **options)
    for parameter in (*ours.parameters(), *theirs.parameters()):
        parameter.data.mul_(weight_scale)
    x = torch.randn(8, 32, 512, **options, requires_grad=True)
    exact = outputs_and_grads(copy.deepcopy(theirs).double(), x.double(), scale=grad_scale)
    results = [outputs_and_grads(layer, x, scale=grad_scale) for layer in (ours, theirs)]
    for index, (actual, peer, wanted) in enumerate(zip(*results, exact, strict=True)):
        axes = (0, 2) if wanted.dim() == 3 else None
        ours_off, peer_off = (
            torch.linalg.vector_norm(y - wanted, dim=axes) for y in (actual, peer)
        )
        assert (ours_off <= 2 * peer_off).all(), (
            f"result {index}: {(ours_off / peer_off).max()} times"
        )


@on_the_gpu
def test_two_layers_on_two_streams_beside_a_long_kernel(eager):
    """Each layer wants most of the GPU, so neither could finish with only part of its blocks."""
    layers = [nn.LSTM(64, 1024, device="cuda"), nn.GRU(64, 1000, device="cuda")]
    x = torch.randn(200, 20, 64, device="cuda", requires_grad=True)
    expected = [outputs_and_grads(layer, x) for layer in layers]
    streams, big = [torch.cuda.Stream() for _ in range(3)], torch.randn(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    results = []
    for _ in range(5):
        with torch.cuda.stream(streams[2]):
            torch.cuda._sleep(5_000_000)
            big @ big
        for layer, stream in zip(layers, streams, strict=False):
            with torch.cuda.stream(stream):
                results.append(outputs_and_grads(layer, x))
    torch.cuda.synchronize()
    for actual, wanted in zip(results, itertools.cycle(expected)):
        assert all(map(torch.equal, actual, wanted))


@on_the_gpu
@pytest.mark.slow
@pytest.mark.parametrize(("path", "hidden"), [("narrow", 128), ("bulk", 512), ("stepwise", 512)])
def test_more_than_2_to_the_31_elements(eager, path, hidden, monkeypatch):
    monkeypatch.setenv("SEQFUSE_RNN_PATH", path)
    options = {"batch_first": True, "bidirectional": path == "narrow"}
    layer = nn.LSTM(8, hidden, **options, device="cuda", dtype=torch.float16)
    x = torch.randn(2**18 // hidden, 2100, 8, device="cuda", dtype=torch.float16)
    assert len(x) * 2100 * 4 * hidden > 2**31

    def last_row(x):
        y = layer(x.requires_grad_())[0]
        return [y[-1].detach(), torch.autograd.grad(y, x, y.detach())[0][-1]]

    assert_same(last_row(x), last_row(x[-1:].detach()), 2e-3)


@on_the_gpu
def test_asking_for_the_path(eager, monkeypatch):
    assert seqfuse.rnn_path("lstm", 16, 300) == "persistent"
    assert seqfuse.rnn_path("gru", 16, 8192, dtype=torch.bfloat16) == "stepwise"
    assert seqfuse.rnn_path("lstm", 16, 300, proj_size=8) == "persistent"
    monkeypatch.setenv("SEQFUSE_RNN_PATH", "stepwise")
    assert seqfuse.rnn_path("lstm", 16, 300) == "stepwise"
    monkeypatch.setenv("SEQFUSE_RNN_PATH", "persistent")
    with pytest.raises(ValueError, match=r"no such kernel .* hidden_size 4000"):
        nn.GRU(4, 4000, device="cuda")(torch.zeros(1, 1, 4, device="cuda"))


def test_inference_saves_nothing(eager):
    layer, x = nn.LSTM(4, 6, device=eager.place), torch.zeros(5, 3, 4, device=eager.place)
    for grad_mode in (False, True):
        with torch.set_grad_enabled(grad_mode), runners.torch_runner.RecordCalls() as recorded:
            layer(x)
        ((op, arguments),) = recorded.calls
        saved = op(*arguments)[-1]
        assert saved.shape == (5, 3, 5 * 6) if grad_mode else saved is None
