"""What PyTorch programs rely on besides an op's values."""

import functools
import io
import os
import signal

import pytest
import runners

torch = runners.require_host("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import seqfuse  # noqa: E402
from seqfuse.torch import functional as F  # noqa: E402
from seqfuse.torch import nn  # noqa: E402


def attention_inputs(qkv, offset):
    return F.fused_qkv_rope(qkv, 2, 1, style="half", offset=offset)


def test_one_compiled_graph_serves_all_lengths_and_offsets():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(attention_inputs, backend=backend, fullgraph=True)
    for length in range(5, 10):
        qkv = torch.randn(2, length, 32)
        torch.testing.assert_close(compiled(qkv, 3 * length), attention_inputs(qkv, 3 * length))
    assert len(graphs) == 2  # PyTorch first assumes that nothing varies


def test_export_keeps_the_length_symbolic():
    class Model(torch.nn.Module):
        def forward(self, qkv):
            return attention_inputs(qkv, qkv.shape[1])

    shapes = [{1: torch.export.Dim("seq_len", max=2**20)}]
    exported = torch.export.export(Model(), (torch.randn(2, 5, 32),), dynamic_shapes=shapes)
    qkv = torch.randn(2, 9, 32)
    torch.testing.assert_close(exported.module()(qkv), attention_inputs(qkv, 9))


def test_meta_tensors_get_shapes_and_errors():
    outputs = attention_inputs(torch.empty(2, 5, 32, device="meta"), 0)
    assert [tuple(y.shape) for y in outputs] == [(2, 5, 2, 8), (2, 5, 1, 8), (2, 5, 1, 8)]
    with pytest.raises(ValueError, match="must be a multiple of"):
        attention_inputs(torch.empty(2, 5, 30, device="meta"), 0)


def test_a_lazily_negated_view_is_read_by_its_values():
    qkv = torch.randn(2, 5, 32, dtype=torch.complex64).conj().imag
    torch.testing.assert_close(attention_inputs(qkv, 1), attention_inputs(qkv.resolve_neg(), 1))


def test_gradients_of_sums_and_under_checkpointing():
    """The gradient of a sum is a tensor whose strides are all 0."""
    qkv = torch.randn(1, 2, 16, dtype=torch.float64, requires_grad=True)

    def loss(x):
        outputs = torch.utils.checkpoint.checkpoint(attention_inputs, x, 2, use_reentrant=False)
        return outputs[0].sum() + outputs[1].square().sum()

    assert torch.autograd.gradcheck(loss, qkv)
    assert torch.autograd.gradgradcheck(loss, qkv)


def test_changing_a_saved_input_is_an_error():
    q = torch.randn(1, 2, 1, 8, requires_grad=True).clone()
    output, _ = F.fused_rope(q, style="half", q_norm=torch.ones(8))
    q.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_the_thread_count_does_not_change_sums(monkeypatch):
    q, weight = torch.randn(4, 300, 4, 64), torch.randn(64, requires_grad=True)
    grads = []
    for threads in ("1", "3"):
        monkeypatch.setenv("SEQFUSE_NUM_THREADS", threads)
        grads += torch.autograd.grad(F.fused_rope(q, style="half", q_norm=weight)[0], weight, q)
    assert torch.equal(*grads)


def test_a_forked_worker_does_not_hang(monkeypatch):
    monkeypatch.setenv("SEQFUSE_NUM_THREADS", "2")
    q = torch.randn(4, 300, 4, 64)
    expected = F.fused_rope(q, style="half")[0].numpy()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(int((F.fused_rope(q, style="half")[0].numpy() != expected).any()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.runners(hosts=["torch"], devices=["gpu"])
def test_tensors_on_two_devices(eager):
    q, inv_freq = torch.randn(1, 2, 1, 8, device="cuda"), torch.rand(4)
    with pytest.raises(ValueError, match="k must be on gpu:0 like q, but is on cpu"):
        F.fused_rope(q, q.cpu(), style="half")
    on_host = F.fused_rope(q, style="half", inv_freq=inv_freq, offset=torch.tensor(3))
    assert torch.equal(
        on_host[0], F.fused_rope(q, style="half", inv_freq=inv_freq.cuda(), offset=3)[0]
    )


def shift(x, mu):
    return F.fused_token_shift(x, mu)[0]


@pytest.mark.parametrize("fallback", [False, True])
def test_a_meta_tensor_beside_a_real_one_is_named(fallback):
    message = "fused_token_shift: mu0 must be on cpu like x, but is on meta"
    with seqfuse.force_fallback(fallback), pytest.raises(ValueError, match=message):
        shift(torch.ones(1, 3, 4), torch.zeros(4, device="meta"))


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize(("start", "left"), [(0, 0), (8, 0), (0, 4)])
def test_a_weight_whose_storage_was_freed_is_named(when, start, left):
    q, weight = torch.ones(1, 2, 1, 8, requires_grad=True), torch.ones(16)[start : start + 8]
    run = functools.partial(F.fused_rope, q, style="half", q_norm=weight)
    run = run if when == "forward" else run()[0].sum().backward
    weight.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match=r"fused_rope(_grad)?: q_norm has no memory"):
        run()


@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_sparse_tensor_is_named(needs_grad):
    with pytest.raises(TypeError, match="fused_token_shift: x must be a dense tensor"):
        shift(torch.ones(1, 3, 4).to_sparse().requires_grad_(needs_grad), torch.ones(4))


@pytest.mark.filterwarnings("ignore:.*runs in the framework's own ops")
@pytest.mark.parametrize("tool", ["jvp", "dual", "grad", "vmap"])
def test_forward_mode_and_transforms(tool):
    """The op is linear, and keeps the norm."""
    x, tangent = torch.randn(2, 2, 5, 32)

    def turn(qkv):
        return torch.cat(attention_inputs(qkv, 3), 2)

    if tool == "jvp":
        actual = torch.func.jvp(turn, (x,), (tangent,))[1]
    elif tool == "dual":
        with forward_ad.dual_level():
            actual = forward_ad.unpack_dual(turn(forward_ad.make_dual(x, tangent))).tangent
    elif tool == "grad":
        actual = turn(torch.func.grad(lambda qkv: turn(qkv).square().sum() / 2)(tangent))
    else:
        actual = torch.func.vmap(turn)(torch.stack([x, tangent]))[1]
    torch.testing.assert_close(actual, turn(tangent))


def test_an_exported_op_refuses_a_tangent():
    x = torch.ones(1, 2, 3)
    with pytest.raises(RuntimeError, match="has no forward-mode derivative"):
        torch.func.jvp(
            lambda dt: torch.ops.seqfuse.fused_trapezoid_weights(x, dt, None), (x,), (x,)
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("layer", [None, "RWKV7TimeMix", "Mamba3"])
def test_a_trace_is_saved_and_serves_other_lengths(layer):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mixer = getattr(nn, layer)(64) if layer else lambda x: (x,)

        def forward(self, x):
            q = (x + self.mixer(x)[0]).unflatten(2, (4, 16))
            return F.fused_rope(q, style="half", inv_freq=[0.5, 0.1], offset=x.shape[1])[0]

    model, file, x = Model(), io.BytesIO(), torch.randn(2, 9, 64, requires_grad=True)
    torch.jit.save(torch.jit.trace(model, torch.randn(2, 5, 64)), file)
    outputs = torch.jit.load(io.BytesIO(file.getvalue()))(x), model(x)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_op_is_exported_to_onnx_in_pytorchs_own_ops(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Model(torch.nn.Module):
        def forward(self, q):
            return F.fused_rope(q, style="half", offset=3)[0]

    q = torch.randn(2, 5, 2, 8)
    torch.onnx.export(Model(), (q,), tmp_path / "model.onnx", input_names=["q"], dynamo=dynamo)
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"q": q.numpy()})
    torch.testing.assert_close(torch.tensor(output), Model()(q))


def test_a_scans_flops_are_counted():
    tokens = torch.zeros(6, 2, 5, 3, 8, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        F.generalized_delta_rule(*tokens)[0].sum().backward()
    assert counter.get_total_flops() == 3 * (2 * 5 * 3) * 4 * (2 * 8 * 8)


def test_the_gated_delta_rules_flops_count_each_value_head():
    keys, v = torch.zeros(2, 5, 1, 8), torch.zeros(2, 5, 3, 4, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        F.gated_delta_rule(keys, keys, v, v[..., 0], v[..., 0])[0].sum().backward()
    assert counter.get_total_flops() == 3 * (2 * 5 * 3) * 3 * (2 * 8 * 4)


def test_mamba2s_flops_count_each_head():
    keys, x = torch.zeros(2, 5, 1, 8), torch.zeros(2, 5, 3, 4, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        F.fused_mamba2_scan(x, x[..., 0], -torch.ones(3), keys, keys).sum().backward()
    assert counter.get_total_flops() == 3 * (2 * 5 * 3) * 2 * (2 * 8 * 4)


def test_the_multi_input_scans_flops_count_each_rank():
    keys, v = torch.zeros(2, 5, 7, 1, 8), torch.zeros(2, 5, 3, 4, requires_grad=True)
    scalars, weights = torch.zeros(3, 2, 3, 5), [*torch.ones(2, 3, 7, 8), *torch.ones(3, 3, 7, 4)]
    with FlopCounterMode(display=False) as counter:
        F.fused_mamba3_mimo_scan(keys, keys, v, *scalars, *weights, v)[0].sum().backward()
    assert counter.get_total_flops() == 3 * (2 * 5 * 3) * 7 * 2 * (2 * 8 * 4)


def test_a_returned_state_can_be_changed_in_place():
    layer, x = nn.Mamba3(32, 16, headdim=16), torch.randn(2, 5, 32, requires_grad=True)
    grads = []
    for changes in (False, True):
        y, state = layer(x)
        loss = y.sum() + sum(part.sum() for part in state)
        for part in state if changes else ():
            part.detach_().zero_()
        grads += torch.autograd.grad(loss, x)
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_a_norms_result_can_be_changed_in_place(backend):
    def plain(x, residual, weight):
        return torch.nn.functional.layer_norm(x + residual, [8], weight), x + residual

    fused = torch.compile(F.fused_add_norm, backend=backend) if backend else F.fused_add_norm
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 8), (3, 8), (8,)]]
    grads = []
    for op in (fused, plain):
        out, total = op(*inputs)
        grads.append(torch.autograd.grad((out.relu_() * total).sum(), inputs))
    torch.testing.assert_close(*grads)


def test_a_change_of_the_sum_that_a_norm_reads_is_pytorchs_error():
    x = torch.randn(3, 8, requires_grad=True)
    out, total = F.fused_add_norm(x, x, torch.ones(8))
    total += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.runners(hosts=["torch"], modes=["eager"], devices=["gpu"])
def test_values_on_the_cpu_cannot_be_captured(eager):
    q, layer = torch.ones(2, 3, 1, 8, device="cuda"), nn.GRU(8, 8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        q = q + 1
        with pytest.raises(ValueError, match="captured, offset must be a tensor on the GPU"):
            F.fused_rope(q, style="half", offset=[1, 2])
        with pytest.raises(ValueError, match="captured, sequence_length must be a tensor on the"):
            layer(q[:, :, 0], None, torch.tensor([1, 2, 2]))
