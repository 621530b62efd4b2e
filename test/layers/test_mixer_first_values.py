"""The first values of the mixing layers, however a layer comes by them."""

import numpy as np
import pytest
import runners
from mixer_cases import X, caller, each_layer, fresh, layers_of, make, weights_of
from op_test import DTYPES, TOLERANCES, assert_close

pytestmark = runners.kernels_in_paddle_and_torch
in_torch, in_paddle = (pytest.mark.runners(hosts=[host]) for host in ("torch", "paddle"))


def seed(runner, number=0):
    host = runners.require_host(runner.host)
    (host.seed if runner.host == "paddle" else host.manual_seed)(number)


def singular_values(matrix):
    return np.linalg.svd(matrix, compute_uv=False)


def assert_like(actual, expected, tolerance=1e-5):
    """Both are weights by name, and may come from different draws."""
    assert actual.keys() == expected.keys()
    for key, wanted in expected.items():
        if "proj" in key or key == "conv1d.weight":
            bound = wanted.shape[-1] ** -0.5
            assert np.abs(actual[key]).max() <= bound * (1 + tolerance), key
            assert actual[key].std() == pytest.approx(bound / 3**0.5, rel=0.1), key
        elif key == "conv1d.bias" and wanted.any():
            assert 0.4 < np.abs(actual[key]).max() <= 0.5 * (1 + tolerance), key
        elif wanted.ndim == 2 and key != "r_k":
            assert_close(singular_values(actual[key]), singular_values(wanted), tolerance, key)
        else:
            assert_close(actual[key], wanted, tolerance, key)


def test_rwkv_lms_values(eager):
    nn = layers_of(eager)
    att = weights_of(eager, nn.RWKV7TimeMix(32, 16, 2, 6, gate_rank=128, device=eager.place))
    ffn = weights_of(eager, nn.RWKV7ChannelMix(32, None, 2, 6, device=eager.place))
    gains = {"receptance.weight": 1, "key.weight": 0.1, "value.weight": 1, "output.weight": 0}
    for key, gain in (gains | {"w2": 0.1, "a2": 0.1, "v2": 0.1, "g2": 0.2, "g1": 0}).items():
        np.testing.assert_allclose(singular_values(att[key]), gain, rtol=1e-5, err_msg=key)
    np.testing.assert_allclose(singular_values(ffn["key.weight"]), 1, rtol=1e-5)
    assert not ffn["value.weight"].any()
    assert not att["ln_x.bias"].any()
    np.testing.assert_allclose(att["ln_x.weight"], (3 / 6) ** 0.7, rtol=1e-6)
    assert np.abs(att["receptance.weight"] - att["value.weight"]).max() > 0.1


def test_orthogonal_matrices_have_no_bias(eager):
    """A bare QR makes the diagonal negative on average: its trace would be about -10."""
    seed(eager)
    layer = layers_of(eager).RWKV7TimeMix(256, device=eager.place)
    assert abs(np.trace(eager.array(layer.value.weight))) < 4


def test_mamba_ssms_values(eager):
    weights = weights_of(eager, fresh(eager, "normed_mamba3", dt_min=1e-4, dt_max=1.0))
    for key in ("B_bias", "C_bias", "D", "B_norm.weight", "C_norm.weight", "norm.weight"):
        assert (weights[key] == 1).all()
    dt = np.logaddexp(0, weights["dt_bias"])
    np.testing.assert_allclose(np.log10(dt), np.arange(-3.75, 0, 0.5), atol=1e-5)


@each_layer
def test_they_follow_the_seed_when_built_and_when_reset(eager, name):
    def built(number):
        seed(eager, number)
        return weights_of(eager, fresh(eager, name))

    used, _ = make(eager, name)
    seed(eager, 1)
    used.reset_parameters()
    np.testing.assert_equal(weights_of(eager, used), built(1))
    first, second = built(1), built(2)
    assert any((first[key] != second[key]).any() for key in first)


@each_layer
def test_a_sublayer_resets_itself(eager, name):
    layer, _ = make(eager, name)
    for child in layer.children():
        child.reset_parameters()
    actual, expected = (
        {key: x for key, x in weights_of(eager, each).items() if "." in key}
        for each in (layer, fresh(eager, name))
    )
    assert_like(actual, expected)


@each_layer
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtype(eager, name, dtype):
    wanted = getattr(runners.require_host(eager.host), dtype)
    layer = fresh(eager, name, dtype=wanted)
    for _ in range(2):
        assert all(parameter.dtype == wanted for parameter in layer.parameters())
        expected = weights_of(eager, fresh(eager, name))
        assert_like(weights_of(eager, layer), expected, max(TOLERANCES[dtype], 1e-5))
        layer.reset_parameters()


@each_layer
@in_torch
@pytest.mark.parametrize("order", ["parents first", "children first", "module by module"])
def test_built_on_the_meta_device(eager, name, order):
    torch = runners.require_host("torch")
    if order == "parents first":
        layer = fresh(eager, name, device="meta")
    else:
        with torch.device("meta"):
            layer = fresh(eager, name, device=None)
    assert all(parameter.is_meta for parameter in layer.parameters())
    assert caller(layer)(torch.empty(X.shape, device="meta"))[0].shape == X.shape

    def allocate(module, recurse):
        module.to_empty(device=eager.place, recurse=recurse)
        for parameter in module.parameters(recurse):
            parameter.detach().fill_(torch.nan)

    if order != "module by module":
        allocate(layer, True)
    for module in list(layer.modules())[:: -1 if order == "children first" else 1]:
        if order == "module by module":
            allocate(module, False)
        module.reset_parameters()
    assert_like(weights_of(eager, layer), weights_of(eager, fresh(eager, name)))
    assert caller(layer)(eager.tensor(X))[0].isfinite().all()


@pytest.mark.runners(hosts=["torch"], devices=["cpu"])
def test_sharded_before_it_has_memory(eager):
    torch = runners.require_host("torch")
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for name in ("time_mix", "channel_mix", "normed_mamba3", "mimo", "mamba2"):
            layer = fresh(eager, name, device="meta")
            for module in (*layer.children(), layer):
                fully_shard(module, mesh=mesh)
            layer.to_empty(device="cpu").reset_parameters()
            weights = {key: x.full_tensor() for key, x in layer.state_dict().items()}
            plain = fresh(eager, name)
            assert_like({key: x.numpy() for key, x in weights.items()}, weights_of(eager, plain))
            plain.load_state_dict(weights)
            assert caller(layer)(eager.tensor(X))[0].equal(caller(plain)(eager.tensor(X))[0])
    finally:
        torch.distributed.destroy_process_group()


@each_layer
@in_paddle
@pytest.mark.parametrize("way", ["initialize", "reset_parameters"])
def test_built_lazily(eager, name, way):
    with runners.require_host("paddle").LazyGuard():
        layer = fresh(eager, name)
    assert not any(parameter._is_initialized() for parameter in layer.parameters())
    for each in layer.parameters() if way == "initialize" else [layer]:
        getattr(each, way)()
    assert_like(weights_of(eager, layer), weights_of(eager, fresh(eager, name)))
    assert np.isfinite(eager.array(caller(layer)(eager.tensor(X))[0])).all()


@each_layer
@in_paddle
def test_built_in_a_static_program(eager, name):
    paddle = runners.require_host("paddle")
    from runners.paddle_runner import static_program

    with static_program() as program, paddle.static.scope_guard(paddle.static.Scope()):
        layer = fresh(eager, name)
        y, _ = caller(layer)(paddle.static.data("x", [-1, -1, 32]))
        executor, parameters = paddle.static.Executor(eager.place), dict(layer.named_parameters())
        executor.run(paddle.static.default_startup_program())
        y, *values = executor.run(program, {"x": X}, [y, *parameters.values()])
        with pytest.raises(RuntimeError, match="reset_parameters needs dynamic mode"):
            layer.reset_parameters()
    weights, plain = dict(zip(parameters, values, strict=True)), fresh(eager, name)
    assert_like(weights, weights_of(eager, plain))
    plain.set_state_dict(plain.state_dict() | weights)
    assert_close(y, eager.array(caller(plain)(eager.tensor(X))[0]), 1e-5)
