"""The mixing layers."""

from unittest import mock

import numpy as np
import pytest
import runners
from mixer_cases import (
    X,
    assert_same_results,
    each_layer,
    each_variant,
    layers_of,
    make,
    results_of,
)
from op_test import TOLERANCES, assert_close

pytestmark = runners.kernels_in_paddle_and_torch


@each_variant
def test_prefill_and_steps_equal_one_call(eager, name):
    _, call = make(eager, name)
    x = eager.tensor(X)
    y, state = call(x[:, :17])
    parts = [y]
    for t in range(17, 21):
        y, state = call(x[:, t : t + 1], state=state)
        parts.append(y)
    assert_close(np.concatenate(eager.arrays(parts), 1), eager.array(call(x)[0]), 1e-5)


@pytest.mark.parametrize("name", ["first_time_mix", "time_mix"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("error:.*needs a gradient")
def test_decoding_without_gradients_takes_one_op_for_the_gates(eager, compiled, name):
    layer, call = make(eager, name)
    x, (_, state) = eager.tensor(X[:, 9:10].copy()), call(eager.tensor(X[:, :9].copy()))
    expected = eager.array(call(x, state=state)[0])
    F = layer._kit.functional
    with runners.require_host(eager.host).no_grad():
        if compiled and eager.host == "paddle":
            runners.require_host("paddle").jit.to_static(layer, full_graph=True)
        elif compiled:
            runners.require_host("torch").compiler.reset()
            layer.compile(fullgraph=True, backend="aot_eager")
        else:
            with mock.patch.object(F, "fused_rwkv7_gates", wraps=F.fused_rwkv7_gates) as op:
                call(x, state=state)
            op.assert_called_once()
        assert_close(eager.array(call(x, state=state)[0]), expected, 1e-5)


@pytest.mark.runners(hosts=["torch"], devices=["cpu"])
def test_an_exported_step_takes_any_batch_and_trains(eager):
    torch = runners.require_host("torch")
    layer, call = make(eager, "time_mix")
    x, rows = eager.tensor(np.resize(X, (200, 1, 32))), {0: torch.export.Dim("batch_size")}
    with torch.no_grad():
        step = torch.export.export(layer, (x[:2], x[2:4]), dynamic_shapes=(rows, rows)).module()
    results = step(x, x)[0], call(x)[0]
    grads = [
        torch.autograd.grad(y.sum(), m.w1)[0] for y, m in zip(results, (step, layer), strict=True)
    ]
    assert_same_results(eager.arrays([results[0], grads[0]]), eager.arrays([results[1], grads[1]]))


@pytest.mark.runners(hosts=["torch"])
def test_a_half_time_mix_may_keep_its_offsets_in_float32(eager):
    layer, call = make(eager, "time_mix")
    x = eager.tensor(X)
    expected, offsets = eager.array(call(x)[0]), [layer.w0.data, layer.a0.data, layer.v0.data]
    layer.half()
    layer.w0.data, layer.a0.data, layer.v0.data = offsets
    assert_close(eager.array(call(x.half())[0]), expected, 2 * TOLERANCES["float16"])


@each_variant
def test_a_packed_batch_equals_its_sequences(eager, name):
    _, call = make(eager, name)
    packed, _ = call(
        eager.tensor(X.reshape(1, 42, 32)), cu_seqlens=eager.tensor(np.array([0, 21, 42]))
    )
    assert_close(eager.array(packed).reshape(X.shape), eager.array(call(eager.tensor(X))[0]), 1e-5)


@each_variant
@pytest.mark.runners(hosts=["torch"])
def test_the_hosts_and_devices_agree(eager, name):
    other = runners.make("paddle" if eager.device == "cpu" else "torch", "eager", "cpu")
    for ours, theirs in zip(*(results_of(r, *make(r, name)) for r in (eager, other)), strict=True):
        assert_close(ours, theirs, 1e-4)


@each_variant
def test_a_compiled_layer_equals_the_eager_one(eager, name):
    layer, call = make(eager, name)
    expected = results_of(eager, layer, call)
    if eager.host == "paddle":
        runners.require_host("paddle").jit.to_static(layer, full_graph=True)
    else:
        runners.require_host("torch").compiler.reset()
        layer.compile(fullgraph=True, backend="aot_eager")
    assert_same_results(results_of(eager, layer, call), expected)


@each_variant
@pytest.mark.runners(hosts=["paddle"])
def test_paddles_default_tracer_makes_one_graph(eager, name, monkeypatch):
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
    from paddle.jit.sot.symbolic.compile_cache import FallbackWrapper

    layer, call = make(eager, name)
    x = eager.tensor(X)

    def results():
        _, state = call(x[:, :5])
        later = [call(x[:, :length], state=state)[0] for length in (1, 2, 3)]
        return [*results_of(eager, layer, call), *eager.arrays(later)]

    expected = results()
    OpcodeExecutorCache().clear()
    monkeypatch.setenv("MIN_GRAPH_SIZE", "0")  # Paddle 2.6 would run a short layer eagerly
    runners.require_host("paddle").jit.to_static(layer, full_graph=False)
    run = FallbackWrapper.__call__
    with mock.patch.object(FallbackWrapper, "__call__", autospec=True, side_effect=run) as graphs:
        assert_same_results(results(), expected)
    assert graphs.call_count == 5  # one for each call


@each_variant
@pytest.mark.runners(hosts=["paddle"])
def test_a_static_layer_keeps_the_gradient_of_each_result(eager, name, monkeypatch):
    paddle = runners.require_host("paddle")
    layer, _ = make(eager, name)

    def grads():
        inputs = [eager.tensor(X, requires_grad=True) for _ in range(1 + (name == "time_mix"))]
        results = [y for y in paddle.utils.flatten(layer(*inputs)) if y is not None]
        random = np.random.default_rng(2)
        seeds = [eager.tensor(random.standard_normal(y.shape, "float32")) for y in results]
        return eager.arrays(eager.gradients(results, inputs, seeds))

    expected = grads()
    # Paddle 2.6 leaves this out for half tensors, whose products its CPU lacks.
    program = "paddle.jit.dy2static.partial_program.PartialProgramLayer"
    monkeypatch.setattr(f"{program}.prepare_gradient_aggregation", lambda *_: None)
    paddle.jit.to_static(layer, full_graph=True)
    assert_same_results(grads(), expected)


@each_layer
@pytest.mark.parametrize("shape", [(2, 0, 32), (0, 3, 32)])
def test_no_tokens(eager, name, shape):
    if not eager.has_empty_tensors:
        pytest.skip("this Paddle's custom ops cannot return an empty tensor")
    y, _ = make(eager, name)[1](eager.tensor(np.zeros(shape, "float32")))
    assert tuple(y.shape) == shape


def scale_projection(eager, layer, parts):
    """Multiplies these parts of a Mamba-3 layer's projection by 10."""
    factors = np.repeat([10 if i in parts else 1 for i in range(8)], layer._widths)
    add_hook = getattr(layer.in_proj, "register_forward_post_hook", None)
    add_hook = add_hook or layer.in_proj.register_forward_hook
    add_hook(lambda *y: y[2] * eager.tensor(factors.astype("float32")))


@pytest.mark.parametrize(
    "name", ["time_mix", "mamba3", "normed_mamba3", "mamba2", "gated_delta_net", "kda"]
)
def test_a_change_of_eps_equals_a_change_of_scale(eager, name):
    """A norm gives the same for x and eps as for 10 x and 100 eps."""
    layer, call = make(eager, name, norm_eps=0.5)
    norms = [each for each in layer.children() if hasattr(each, "eps")]
    assert [each.eps for each in norms] == [0.5] * {"mamba3": 2, "normed_mamba3": 3}.get(name, 1)
    x = eager.tensor(X)
    expected = eager.array(call(x)[0])
    assert np.abs(expected - eager.array(make(eager, name)[1](x)[0])).max() > 0.01
    for norm in norms:
        norm.eps = 50.0
        if norm not in (getattr(layer, "B_norm", None), getattr(layer, "C_norm", None)):
            norm.register_forward_pre_hook(lambda _, inputs: (10 * inputs[0], *inputs[1:]))
    if hasattr(layer, "B_norm"):  # whose op takes k and q from the projection
        scale_projection(eager, layer, [2, 3])
    assert_close(eager.array(call(x)[0]), expected, 1e-5)


@pytest.mark.parametrize(("norm", "part"), [("B_norm", 2), ("C_norm", 3)])
def test_each_of_mamba3s_norms_has_its_own_eps(eager, norm, part):
    layer, call = make(eager, "mamba3", norm_eps=0.5)
    expected = results_of(eager, layer, call)
    getattr(layer, norm).eps = 50.0
    scale_projection(eager, layer, [part])
    assert_same_results(results_of(eager, layer, call), expected)


@each_variant
@pytest.mark.runners(hosts=["torch"])
@pytest.mark.parametrize("way", ["autocast", "cast"])
def test_half_precision(eager, name, way):
    torch = runners.require_host("torch")
    layer, call = make(eager, name)
    x = eager.tensor(X)
    expected = eager.array(call(x)[0])
    with torch.autocast(eager.place, torch.float16, enabled=way == "autocast"):
        y, _ = call(x) if way == "autocast" else layer.half() and call(x.half())
    y.sum().backward()
    assert y.dtype == torch.float16
    assert_close(eager.array(y), expected, 2 * TOLERANCES["float16"])  # several ops round in turn
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.runners(hosts=["torch"], devices=["cpu"])
def test_the_first_block_ignores_a_checkpoints_value_mix(eager):
    first, later = (layers_of(eager).RWKV7TimeMix(32, 16, layer_id) for layer_id in (0, 1))
    first.load_state_dict(later.state_dict())
    assert first.key.weight.equal(later.key.weight)
    with pytest.raises(RuntimeError, match=r"Missing key.*v0"):
        later.load_state_dict(first.state_dict())


@pytest.mark.runners(devices=["cpu"])
def test_bad_arguments(eager):
    nn, x = layers_of(eager), eager.tensor(X)
    for make_or_call, message in [
        (lambda: nn.RWKV7TimeMix(100), "head_dim must divide hidden_size = 100, but is 64"),
        (lambda: nn.RWKV7ChannelMix(32, layer_id=2, num_layers=2), "num_layers must be at least 3"),
        (lambda: nn.Mamba3(96, ngroups=2), "ngroups must divide the number of heads = 3"),
        (lambda: nn.Mamba3(32, rope_fraction=2), "rope_fraction must rotate"),
        (lambda: nn.Mamba3(32, A_activation="relu"), 'Mamba3: A_activation must be "softplus" or'),
        (lambda: nn.Mamba3(32, chunk_size=0), "Mamba3: chunk_size must be at least 1"),
        (lambda: nn.Mamba3(32, norm_eps=np.nan), "Mamba3: norm_eps must be finite and above 0"),
        (lambda: nn.RWKV7TimeMix(64, norm_eps=-1), "RWKV7TimeMix: norm_eps must be finite"),
        (lambda: nn.RWKV7ChannelMix(8, device="abacus"), "RWKV7ChannelMix: device must name"),
        (lambda: nn.Mamba3(64)(x), r"u must be \[batch_size, seq_len, 64\], but its shape is"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_or_call()
    with pytest.raises(TypeError, match=r"Mamba3: dtype must be .*float16"):
        nn.Mamba3(32, dtype=runners.require_host(eager.host).int32)
    with pytest.raises(TypeError, match="RWKV7TimeMix: state must be a pair of tensors"):
        nn.RWKV7TimeMix(32, 16)(x, state=x)
    with pytest.raises(TypeError, match="v_first must be a tensor, but is None"):
        nn.RWKV7TimeMix(32, 16, 1)(x)
