"""What PyTorch programs rely on besides an op's values."""

import os
import signal

import pytest
import runners

torch = runners.require_host("torch")

from seqfuse.torch import functional as F  # noqa: E402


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
