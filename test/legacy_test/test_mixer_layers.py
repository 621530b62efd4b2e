"""The RWKV-7 and Mamba-3 layers."""

import importlib

import numpy as np
import pytest
import runners
from op_test import TOLERANCES, assert_close

LAYERS = {
    "first_time_mix": ("RWKV7TimeMix", {"head_dim": 16}),
    "time_mix": ("RWKV7TimeMix", {"head_dim": 16, "layer_id": 2, "gate_rank": 8}),
    "channel_mix": ("RWKV7ChannelMix", {}),
    "mamba3": ("Mamba3", {"d_state": 16, "headdim": 16}),
    "normed_mamba3": (
        "Mamba3",
        {"d_state": 8, "headdim": 8, "ngroups": 2, "is_outproj_norm": True},
    ),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
X = np.random.default_rng(0).standard_normal((2, 21, 32), "float32")

pytestmark = runners.kernels_in_paddle_and_torch


def layers_of(runner):
    if not runner.own_kernels_work:
        pytest.skip("this Paddle's own GPU kernels cannot run a layer")
    return importlib.import_module(
        f"seqfuse.{'incubate' if runner.host == 'paddle' else 'torch'}.nn"
    )


def make(runner, name):
    """The layer with the same random weights in every host, and a function that calls it."""
    kind, options = LAYERS[name]
    layer = getattr(layers_of(runner), kind)(32, **options)
    random = np.random.default_rng(1)
    weights = {
        key: runner.tensor(random.standard_normal(tuple(value.shape), "float32") / 4)
        for key, value in sorted(layer.state_dict().items())
    }
    if runner.host == "paddle":
        assert layer.set_state_dict(weights) == ([], [])
    else:
        layer.to(runner.place).load_state_dict(weights)

    def call(x, **options):
        results = layer(x, x, **options) if kind == "RWKV7TimeMix" else layer(x, **options)
        return results[0], results[-1]

    return layer, call


@each_layer
def test_prefill_and_steps_equal_one_call(eager, name):
    _, call = make(eager, name)
    x = eager.tensor(X)
    y, state = call(x[:, :17])
    parts = [y]
    for t in range(17, 21):
        y, state = call(x[:, t : t + 1], state=state)
        parts.append(y)
    assert_close(np.concatenate(eager.arrays(parts), 1), eager.array(call(x)[0]), 1e-5)


@each_layer
def test_a_packed_batch_equals_its_sequences(eager, name):
    _, call = make(eager, name)
    packed, _ = call(
        eager.tensor(X.reshape(1, 42, 32)), cu_seqlens=eager.tensor(np.array([0, 21, 42]))
    )
    assert_close(eager.array(packed).reshape(X.shape), eager.array(call(eager.tensor(X))[0]), 1e-5)


def results_of(runner, layer, call):
    """The output, and the gradients of the input and of every parameter."""
    x = runner.tensor(X, requires_grad=True)
    y, _ = call(x)
    parameters = [value for _, value in sorted(layer.named_parameters())]
    seed = runner.tensor(X.astype(runner.array(y).dtype))
    return runner.arrays([y, *runner.gradients([y], [x, *parameters], [seed])])


@each_layer
@pytest.mark.runners(hosts=["torch"])
def test_the_hosts_and_devices_agree(eager, name):
    other = runners.make("paddle" if eager.device == "cpu" else "torch", "eager", "cpu")
    for ours, theirs in zip(*(results_of(r, *make(r, name)) for r in (eager, other)), strict=True):
        assert_close(ours, theirs, 1e-4)


@each_layer
def test_a_compiled_layer_equals_the_eager_one(eager, name):
    layer, call = make(eager, name)
    expected = results_of(eager, layer, call)
    if eager.host == "paddle":
        runners.require_host("paddle").jit.to_static(layer, full_graph=True)
    else:
        layer.compile(fullgraph=True, backend="aot_eager")
    for actual, wanted in zip(results_of(eager, layer, call), expected, strict=True):
        assert_close(actual, wanted, 1e-5)


@each_layer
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
        (lambda: nn.Mamba3(32, rope_fraction=2), "rope_fraction must turn"),
        (lambda: nn.Mamba3(64)(x), r"u must be \[batch_size, seq_len, 64\], but its shape is"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_or_call()
    with pytest.raises(TypeError, match="v_first must be a tensor, but is None"):
        nn.RWKV7TimeMix(32, 16, 1)(x)
