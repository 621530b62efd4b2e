"""What is particular to `Mamba2`, and to the multi-input form of `Mamba3`."""

import copy

import numpy as np
import pytest
import runners
from mixer_cases import X, fresh, layers_of, load, make, results_of, weights_of
from op_test import assert_close

pytestmark = runners.kernels_in_paddle_and_torch
TOKENS = X[0].astype("float64")


def silu(x):
    return x / (1 + np.exp(-x))


def normalised(x, eps):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)


@pytest.mark.parametrize(
    ("model_type", "changes", "options"),
    [
        ("mamba2", {"use_bias": True}, {"headdim": 16, "bias": True}),
        ("nemotron_h", {}, {"expand": 1.5, "headdim": 12, "ngroups": 2}),
        (
            "zamba2",
            {"time_step_min": 0.2, "time_step_max": 0.3},
            {"headdim": 16, "ngroups": 2, "dt_limit": (0.2, np.inf)},
        ),
        (
            "falcon_h1",
            {"ssm_in_multiplier": 1.0, "ssm_multipliers": None, "mamba_rms_norm": True},
            {"expand": 1.5, "headdim": 12, "ngroups": 2, "norm_before_gate": True},
        ),
    ],
)
def test_mamba2_equals_the_layers_of_transformers(eager, model_type, changes, options):
    from transformers_models import linear_attention_of, small_model

    theirs = linear_attention_of(small_model(model_type, **changes))
    if model_type == "nemotron_h":  # whose limit depends on the version
        options = {**options, "dt_limit": theirs.time_step_limit}
    ours = layers_of(eager).Mamba2(32, 8, **options, device=eager.place)
    weights = {key: eager.tensor(x.numpy()) for key, x in theirs.state_dict().items()}
    assert tuple(load(ours, weights)) == ([], [])
    expected = results_of(runners.make("torch", "eager", "cpu"), theirs, lambda x: (theirs(x), 0))
    for actual, wanted in zip(results_of(eager, ours, ours), expected, strict=True):
        assert_close(actual, wanted, 1e-4)


def test_mamba2_with_an_mlp_and_no_norm_follows_its_definition(eager):
    layer, _ = make(eager, "mamba2_with_mlp")
    w = weights_of(eager, layer)
    projected = TOKENS @ w["in_proj.weight"].T + w["in_proj.bias"]
    mlp_gate, mlp, z, xbc, dt = np.split(projected, np.cumsum([24, 24, 40, 56]), -1)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(xbc, [(3, 0), (0, 0)]), 4, 0)
    x, B, C = np.split(silu((windows * w["conv1d.weight"][:, 0]).sum(-1)), [40, 48], -1)
    dt = np.logaddexp(0, dt + w["dt_bias"]).clip(0.4, 0.9).repeat(8, -1)
    state, rates, outputs = 0, np.exp(w["A_log"]).repeat(8), []
    for t in range(len(TOKENS)):
        state = np.exp(-dt[t] * rates)[:, None] * state + np.outer(dt[t] * x[t], B[t])
        outputs.append(state @ C[t] + w["D"] * x[t])
    inner = np.concatenate([silu(mlp_gate) * mlp, np.stack(outputs) * silu(z)], -1)
    y, (window, memory) = layer(eager.tensor(X[:1]))
    assert_close(eager.array(y)[0], inner @ w["out_proj.weight"].T + w["out_proj.bias"], 1e-5)
    assert_close(eager.array(window)[0], xbc[-3:].T, 1e-5)
    assert_close(eager.array(memory)[0], state.reshape(5, 8, 8), 1e-5)


def test_mamba2s_first_values(eager):
    options = {"A_init_range": (2, 10), "dt_min": 1e-4, "dt_max": 1.0, "dt_init_floor": 1e-3}
    layer = fresh(eager, "mamba2", **options, conv_init=0.01, bias=True)
    weights = weights_of(eager, layer)
    np.testing.assert_allclose(np.exp(weights["A_log"]), np.arange(2.5, 10), 1e-6)
    dt = np.logaddexp(0, weights["dt_bias"])
    np.testing.assert_allclose(np.log10(dt), np.arange(-3.75, 0, 0.5).clip(-3), atol=1e-5)
    assert set(weights["D"]) == set(weights["norm.weight"]) == {1}
    for key, bound in {"conv1d.weight": 0.01, "in_proj.bias": 32**-0.5}.items():
        assert 0.8 * bound < np.abs(weights[key]).max() <= bound * (1 + 1e-6)
    for each in (layer, copy.deepcopy(layer)):
        marked = [key for key, x in each.named_parameters() if hasattr(x, "_no_weight_decay")]
        assert marked == ["dt_bias", "A_log", "D"]


@pytest.mark.parametrize("name", ["mimo", "plain_mimo"])
def test_multi_input_mamba3_follows_its_definition(eager, name):
    eps = 0.1
    layer, _ = make(eager, name, norm_eps=eps, A_activation="softplus")
    w, rank, groups = weights_of(eager, layer), layer.mimo_rank, layer.ngroups
    widths = [64, 64, *[rank * groups * 8] * 2, 4, 4, 4]
    state, last, theta, outputs = 0, 0, 0, []

    def rotated(x, key):
        """`[heads, rank, d_state]`, with the pairs (0, 4) and (1, 5) turned by theta."""
        x = normalised(x.reshape(rank, groups, 8), eps) * w[f"{key}_norm.weight"]
        x = x.repeat(4 // groups, 1).swapaxes(0, 1) + w[f"{key}_bias"]
        pairs = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * np.pad(theta, [(0, 0), (0, 2)]))[
            :, None
        ]
        return np.concatenate([pairs.real, pairs.imag], -1)

    for token in TOKENS @ w["in_proj.weight"].T:
        z, x, B, C, dt, rate, trap, angles = np.split(token, np.cumsum(widths))
        dt = np.logaddexp(0, dt + w["dt_bias"])
        theta = theta + np.pi * np.tanh(angles) * dt[:, None]
        decay, share = np.exp(-dt * np.logaddexp(0, rate).clip(1e-4)), 1 / (1 + np.exp(-trap))
        v = x.reshape(4, 1, 16) * w["mimo_x"]
        written = v.swapaxes(1, 2) @ rotated(B, "B")
        decay, old, new = (each[:, None, None] for each in (decay, (1 - share) * dt, share * dt))
        state, last = decay * (state + old * last) + new * written, written
        y = rotated(C, "C") @ state.swapaxes(1, 2) + w["D"][:, None, None] * v
        if layer.is_outproj_norm:
            y = normalised(y, eps) * w["norm.weight"].reshape(4, 1, 16)
        y = y * silu(z.reshape(4, 1, 16) * w["mimo_z"]) * w["mimo_o"]
        outputs.append(w["out_proj.weight"] @ y.sum(1).flatten())
    assert_close(eager.array(layer(eager.tensor(X[:1]))[0])[0], np.stack(outputs), 1e-5)


def test_multi_input_mamba3s_keys_and_first_values(eager):
    weights, single = (weights_of(eager, fresh(eager, "mimo", is_mimo=x)) for x in (True, False))
    assert weights.keys() - single.keys() == {"mimo_x", "mimo_z", "mimo_o"}
    assert single["B_bias"].shape == (4, 1, 8)
    for key, value in {"mimo_x": 0.25, "mimo_z": 1.0, "mimo_o": 0.25}.items():
        np.testing.assert_array_equal(weights[key], np.full((4, 4, 16), value), strict=True)
    for key in ("B_bias", "C_bias"):
        np.testing.assert_array_equal(weights[key], np.ones((4, 4, 8)), strict=True)


@pytest.mark.runners(hosts=["paddle"])
def test_a_saved_multi_input_program_goes_on_from_a_state(eager, tmp_path):
    paddle = runners.require_host("paddle")
    layer, _ = make(eager, "mimo")
    x = eager.tensor(X)
    _, state = layer(x)
    expected = eager.array(layer(x, state)[0])
    specs = [paddle.static.InputSpec([-1, *each.shape[1:]]) for each in state]
    paddle.jit.save(layer, str(tmp_path / "layer"), [paddle.static.InputSpec([-1, -1, 32]), specs])
    assert_close(
        eager.array(paddle.jit.load(str(tmp_path / "layer"))(x, *state)[0]), expected, 1e-5
    )


@pytest.mark.runners(devices=["cpu"])
def test_bad_arguments(eager):
    nn, x = layers_of(eager), eager.tensor(X)
    for make_or_call, message in [
        (lambda: nn.Mamba2(40), r"Mamba2: headdim must divide expand \* d_model = 80, but is 64"),
        (lambda: nn.Mamba2(64, d_ssm=96), "headdim must divide d_ssm = 96"),
        (lambda: nn.Mamba2(32, d_ssm=128), r"expand \* d_model must be at least 128, but is 64"),
        (lambda: nn.Mamba2(96, ngroups=2), "ngroups must divide the number of heads = 3"),
        (lambda: nn.Mamba2(32, d_conv=9), "Mamba2: d_conv must be 1 to 8, but is 9"),
        (lambda: nn.Mamba2(32, conv_init=-1), "conv_init must be above 0"),
        (lambda: nn.Mamba2(32, A_init_range=(0, 1)), "A_init_range must be finite and above 0"),
        (lambda: nn.Mamba2(32, dt_limit=(1, 0)), r"dt_limit must be \(least, greatest\)"),
        (lambda: nn.Mamba2(32, dt_min=1), "Mamba2: dt_min must be above 0 and at most dt_max"),
        (lambda: nn.Mamba2(64)(x), r"Mamba2: u must be \[batch_size, seq_len, 64\]"),
        (lambda: nn.Mamba3(32, is_mimo=True, mimo_rank=17), "Mamba3: mimo_rank must be 1 to 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_or_call()
    for make_or_call, message in [
        (lambda: nn.Mamba2(32, dt_limit=0.1), "Mamba2: dt_limit must be a pair of numbers"),
        (lambda: nn.Mamba2(32, process_group=object()), "Mamba2: process_group must be None"),
        (lambda: nn.Mamba2(32)(x, x), "Mamba2: state must be a pair of tensors"),
    ]:
        with pytest.raises(TypeError, match=message):
            make_or_call()
