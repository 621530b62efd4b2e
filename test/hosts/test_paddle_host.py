"""What Paddle programs rely on besides an op's values."""

import contextlib
import gc
import inspect
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rnn_cases
import runners
from op_test import assert_close, widened
from processes import run
from reference import rnn, rope

paddle = runners.require_host("paddle")

from runners.paddle_runner import static_program  # noqa: E402

from seqfuse._adapters.frameworks import paddle_adapter, paddle_flags  # noqa: E402
from seqfuse.incubate.nn import functional as F  # noqa: E402
from seqfuse.incubate.nn.functional import _ops  # noqa: E402

Q = np.sin(np.arange(96, dtype=np.float32)).reshape(2, 3, 2, 8)

PADDLES_OWN_PROGRAM = """
import json, numpy as np, paddle
from paddle.incubate.nn.functional import fused_rotary_position_embedding

paddle.set_device("cpu")
x = np.sin(np.arange(96, dtype=np.float32)).reshape(2, 3, 2, 8)
table, ids = x[:1, :, :1], np.array([[2, 0, 1], [1, 1, 0]])

def model(q, table, ids):
    a, none, b = fused_rotary_position_embedding(q, None, q, rotary_emb_base=100)
    c, _, _ = paddle.incubate.nn.functional.fused_rotary_position_embedding(
        q, sin=table, cos=table, position_ids=ids, use_neox_rotary_style=False
    )
    return a + b + c

eager = model(*map(paddle.to_tensor, (x, table, ids))).numpy()
paddle.enable_static()
feed = {"q": x, "table": table, "ids": ids}
output = model(*(paddle.static.data(name, v.shape, v.dtype.name) for name, v in feed.items()))
(static,) = paddle.static.Executor().run(feed=feed, fetch_list=[output])
print(json.dumps([eager.tolist(), static.tolist()]))
"""


def test_a_program_for_paddles_own_op_runs_after_install():
    output, _ = run("-c", "import seqfuse; seqfuse.install()\n" + PADDLES_OWN_PROGRAM)
    q, op = Q.astype(np.float64), rope.fused_rotary_position_embedding
    table, ids = q[:1, :, :1], np.array([[2, 0, 1], [1, 1, 0]])
    expected = (
        2 * op(q, rotary_emb_base=100)[0][0] + op(q, None, None, table, table, ids, False)[0][0]
    )
    for result in json.loads(output):
        assert_close(np.array(result), expected, 1e-5)


def test_a_build_for_rocm_takes_the_fallback():
    output, errors = run(
        "-c",
        "import paddle; paddle.is_compiled_with_rocm = lambda: True; paddle.set_device('cpu')\n"
        "from seqfuse.incubate.nn import functional as F\n"
        f"print(F.fused_rope(paddle.to_tensor({Q.tolist()}), style='half')[0].tolist())",
    )
    assert re.search("RuntimeWarning: .* which is slow: SeqFuse has no kernels for ROCm", errors)
    (expected, _), _ = rope.fused_rope(Q.astype(np.float64), style="half")
    assert_close(np.array(json.loads(output)), expected, 1e-5)


def test_our_signature_starts_with_paddles():
    theirs, ours = (
        [(p.name, p.default, p.kind) for p in inspect.signature(op).parameters.values()]
        for op in (
            paddle.incubate.nn.functional.fused_rotary_position_embedding,
            F.fused_rotary_position_embedding,
        )
    )
    assert ours[: len(theirs)] == theirs


def test_an_input_that_gets_no_gradient_keeps_that_of_its_other_uses():
    paddle.set_device("cpu")
    x, mask = (paddle.to_tensor(x, stop_gradient=False) for x in (Q, Q[:, :, 0, 0]))
    doubled = 2 * mask
    out, _ = F.generalized_delta_rule(*[x] * 6, mask=doubled)
    (out.sum() + doubled.sum()).backward()
    np.testing.assert_array_equal(mask.grad.numpy(), np.full((2, 3), 2))


@pytest.mark.parametrize("stop_gradient", [False, True])
@pytest.mark.parametrize(("dt", "came"), [(None, "None"), (Q[0], "of type ndarray")])
def test_an_input_that_is_no_tensor_is_named_with_and_without_gradients(stop_gradient, dt, came):
    paddle.set_device("cpu")
    trap = paddle.to_tensor(Q[0], stop_gradient=stop_gradient)
    with pytest.raises(TypeError, match=f"dt must be a Paddle tensor, but is {came}"):
        F.fused_trapezoid_weights(trap, dt)


def test_each_choice_of_inputs_gets_its_gradients():
    paddle.set_device("cpu")
    ids = np.array([[2, 0, 1], [1, 1, 0]])
    optional = {"k": Q, "position_ids": ids, "offset": ids[:, 0]}
    for chosen in itertools.product([False, True], [None, "position_ids", "offset"]):
        names = ["q", *["k"] * chosen[0], *filter(None, chosen[1:])]
        arrays = {name: optional.get(name, Q) for name in names}
        tensors = {k: paddle.to_tensor(x, stop_gradient=x is not Q) for k, x in arrays.items()}
        outputs = F.fused_rope(**tensors, style="half")
        sum((y * y).sum() for y in outputs if y is not None).backward()
        for name in names[: 1 + chosen[0]]:  # a rotation keeps the norm
            assert_close(tensors[name].grad.numpy(), 2 * Q, 1e-5)


def rope_gradient(**options):
    q = paddle.to_tensor(Q, stop_gradient=False)
    (F.fused_rope(q, **options)[0] * paddle.to_tensor(Q[::-1].copy())).sum().backward()
    return q.grad.numpy()


def test_each_recorded_call_keeps_its_own_attributes():
    paddle.set_device("cpu")
    choices = [
        {"style": "half"},
        {"style": "half", "offset": 2**40 + 1, "inv_freq": [2**-30, 2**-31]},
        {"style": "interleaved", "base": 7},
        {"style": "half", "inv_freq": np.array([1 / 3, 1e-300]), "offset": 1000, "scale": -0.1},
        {"style": "half", "offset": np.int32(5), "base": np.float32(3)},
    ]
    for options in 2 * choices:
        _, backward = rope.fused_rope(Q.astype(np.float64), **options)
        assert_close(rope_gradient(**options), backward(Q[::-1].astype(np.float64))["q"], 1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offset": True}, TypeError, "offset must be an int, a list"),
        ({"offset": -(2**63)}, ValueError, "offset must fit in 64 bits"),
        ({"scale": True}, TypeError, "scale must be a number, but is of type bool"),
        ({"base": -1}, ValueError, "base must be positive"),
        ({"rotary_dim": 3}, ValueError, "rotary_dim .* must be even"),
    ],
)
@pytest.mark.parametrize("recorded", [False, True])
def test_a_bad_attribute_is_refused_after_a_good_call(options, error, message, recorded):
    paddle.set_device("cpu")
    q = paddle.to_tensor(Q, stop_gradient=not recorded)
    F.fused_rope(q, style="half")
    with pytest.raises(error, match=f"^fused_rope: {message}"):
        F.fused_rope(q, style="half", **options)


def test_absent_inputs_and_outputs_under_saved_tensors_hooks():
    def gradient():
        x = paddle.to_tensor(Q, stop_gradient=False)
        y = F.generalized_delta_rule(*[x / 4] * 6, output_final_state=False)
        F.fused_rope(y, style="half")[0].square().sum().backward()
        return x.grad.numpy()

    def pack(x):
        packed.append(x.shape)
        return x.numpy()

    expected, packed = gradient(), []
    with paddle.autograd.saved_tensors_hooks(pack, paddle.to_tensor):
        np.testing.assert_array_equal(gradient(), expected)
    assert packed


def test_a_kept_graph_runs_backward_twice():
    paddle.set_device("cpu")
    q = paddle.to_tensor(Q, stop_gradient=False)
    for _ in range(2):  # the first call of a kind takes another path
        loss = F.fused_rope(q, style="half")[0].square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_close(q.grad.numpy(), 8 * Q, 1e-5)


def test_a_call_under_no_grad_is_not_recorded():
    paddle.set_device("cpu")
    q = paddle.to_tensor(Q, stop_gradient=False)
    assert not F.fused_rope(q, style="half")[0].stop_gradient
    with paddle.no_grad():
        assert F.fused_rope(q, style="half")[0].stop_gradient


@pytest.mark.parametrize("stop_gradient", [False, True])
def test_eager_calls_keep_no_reference_to_their_arguments(stop_gradient):
    paddle.set_device("cpu")
    q, scale = paddle.to_tensor(Q, stop_gradient=stop_gradient), float("1.25")

    def counts_after_calls():
        out, _ = F.fused_rope(q, style="half", scale=scale)
        with pytest.raises(ValueError, match="num_kv_heads"):
            F.fused_rope(q, q[0], style="half", scale=scale)
        gc.collect()
        return [sys.getrefcount(x) for x in (q, scale, out)]

    assert counts_after_calls() == counts_after_calls() == counts_after_calls()


def test_a_wrapped_binding_takes_keywords_and_defaults():
    paddle.set_device("cpu")
    x = paddle.to_tensor(Q[0])
    expected = F.fused_token_shift(x, x[0, 0])[0].numpy()
    for outputs in (_ops.fused_token_shift(x, x[0, 0]), _ops.fused_token_shift(x, mu0=x[0, 0])):
        np.testing.assert_array_equal(outputs[1].numpy(), expected)


def test_the_adapter_compiles_against_the_headers_of_a_cuda_build():
    if not (nvcc := shutil.which("nvcc")):
        pytest.skip("nvcc is not installed")
    if paddle.__version__.startswith("2."):
        pytest.skip("Paddle 2.6's CUDA headers need CUDA 11")
    plan = subprocess.run([nvcc, "--dryrun", "-c", "x.cu"], capture_output=True, text=True).stderr
    top = Path(plan.partition("#$ TOP=")[2].splitlines()[0])
    includes = [f"-isystem{top / folder}" for folder in ("include", "include/cccl")]
    adapter = paddle_adapter()
    flags = ["-std=c++17", "-DPADDLE_WITH_CUDA", "-fsyntax-only", f"-I{adapter.sources}"]
    source = adapter.sources / "hosts" / "paddle" / "adapter.cc"
    command = ["g++", *flags, *includes, *paddle_flags(), source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.runners(hosts=["paddle"], devices=["gpu"])
def test_the_first_gpu_call_warns_if_paddles_own_kernels_are_broken(eager):
    call = "F.fused_rope(paddle.to_tensor(numpy.ones((1, 1, 1, 2), 'float32')), style='half')"
    imports = "import numpy, paddle; from seqfuse.incubate.nn import functional as F"
    _, errors = run("-c", f"{imports}; {call}; {call}")
    assert errors.count("Install a Paddle 3 GPU wheel") == (not eager.own_kernels_work)


@pytest.mark.parametrize(
    "options", [{"q_norm": Q[0, 0, 0]}, {"position_ids": np.ones((2, 3), int)}]
)
def test_a_second_backward_pass_through_a_freed_graph_names_retain_graph(options):
    paddle.set_device("cpu")
    q, options = (
        paddle.to_tensor(Q, stop_gradient=False),
        {k: paddle.to_tensor(x) for k, x in options.items()},
    )
    out, seed = F.fused_rope(q, style="half", **options)[0], paddle.to_tensor(Q)
    out.backward(seed)
    with pytest.raises(ValueError, match="pass retain_graph=True"):
        out.backward(seed)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("cause", ["lazy", "cleared", "freed"])
def test_a_weight_without_memory_is_named(cause, recorded):
    paddle.set_device("cpu")
    with paddle.LazyGuard() if cause == "lazy" else contextlib.nullcontext():
        weight = paddle.nn.Linear(8, 8).bias
    if cause != "lazy":
        weight._clear_data() if cause == "cleared" else weight.get_tensor()._clear()
    with paddle.set_grad_enabled(recorded), pytest.raises(ValueError, match="q_norm has no memory"):
        F.fused_rope(paddle.to_tensor(Q), style="half", q_norm=weight)


def test_a_weight_that_is_freed_before_the_backward_pass_is_named():
    paddle.set_device("cpu")
    weight = paddle.nn.Linear(8, 8).bias
    out = F.fused_rope(paddle.to_tensor(Q), style="half", q_norm=weight)[0]
    weight.get_tensor()._clear()
    with pytest.raises(ValueError, match="q_norm has no memory"):
        out.backward(paddle.to_tensor(Q))


def test_a_sparse_tensor_is_named():
    paddle.set_device("cpu")
    with pytest.raises(TypeError, match="fused_rope: q must be a dense tensor"):
        F.fused_rope(paddle.to_tensor(Q).to_sparse_coo(4), style="half")


@pytest.mark.runners(hosts=["paddle"], modes=["eager"], devices=["gpu"])
@pytest.mark.parametrize("recorded", [False, True])
def test_batches_come_straight_from_a_data_loader(eager, recorded):
    case = rnn_cases.make_case("gru", (4, 5, 6, 8), (), np.array([5, 2, 0, 3]), precision="fp32")
    inputs = {k: x.astype("float32") if x.dtype.kind == "f" else x for k, x in case.inputs.items()}
    (expected, _), backward = rnn.fused_gru(**widened(inputs))

    class Rows(paddle.io.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, row):
            return inputs["x"][row], inputs["sequence_length"][row]

    ((x, lengths),) = paddle.io.DataLoader(Rows(), batch_size=4)
    assert x.place.is_cuda_pinned_place()
    x.stop_gradient = not recorded
    weights = [eager.tensor(inputs[name], recorded) for name in ("weight_ih", "weight_hh")]
    y, h = F.fused_gru(x, *weights, sequence_length=lengths, precision="fp32")
    assert_close(eager.array(y), expected, 1e-5)
    if recorded:
        seed = np.ones(y.shape, "float32")
        grads = paddle.grad([y], [x, weights[0]], [eager.tensor(seed)])
        wanted = backward(seed, np.zeros(h.shape))
        for grad, name in zip(grads, ["x", "weight_ih"], strict=True):
            assert_close(grad.numpy(), wanted[name], 1e-5)
    # With nothing but pinned memory, the op runs on the current GPU.
    assert F.fused_trapezoid_weights(x.detach(), x.detach())[0].place.is_gpu_place()


@pytest.mark.runners(hosts=["paddle"], modes=["eager"], devices=["gpu"])
def test_a_list_of_offsets_cannot_be_captured(eager):
    q, graph = eager.tensor(Q), paddle.device.cuda.graphs.CUDAGraph()
    graph.capture_begin()
    try:
        F.fused_rope(q, style="half")
        with pytest.raises(ValueError, match="captured, offset must be a tensor on the GPU"):
            F.fused_rope(q, style="half", offset=[1, 2])
    finally:
        graph.capture_end()


class Tables(paddle.nn.Layer):
    def forward(self, q, positions):
        angles = positions.cast("float32").unsqueeze(-1) * paddle.arange(8, dtype="float32")
        return F.fused_rotary_position_embedding(q, sin=angles.sin(), cos=angles.cos())[0]


@pytest.mark.parametrize("tool", ["save", "to_static", "static"])
def test_tables_that_are_not_learned_stay_with_the_kernel(tool, tmp_path):
    paddle.set_device("cpu")
    specs = [paddle.static.InputSpec([2, 3, 2, 8]), paddle.static.InputSpec([2, 3], "int64")]
    if tool == "save":
        paddle.jit.save(Tables(), str(tmp_path / "model"), specs)
        program = paddle.jit.load(str(tmp_path / "model")).program()
    elif tool == "to_static":
        layer = paddle.jit.to_static(Tables(), full_graph=True)
        layer(paddle.to_tensor(Q, stop_gradient=False), paddle.ones([2, 3], "int64"))
        program = layer.forward.main_program
    else:
        with static_program() as program:
            Tables()(*(paddle.static.data(f"x{i}", x.shape, x.dtype) for i, x in enumerate(specs)))
    assert "seqfuse_fused_rotary_position_embedding" in str(program)
