"""What is particular to `GatedDeltaNet` and `KimiDeltaAttention`."""

import copy

import numpy as np
import pytest
import runners
from mixer_cases import X, fresh, layers_of, load, make, results_of, weights_of
from op_test import assert_close

pytestmark = runners.kernels_in_paddle_and_torch
both_layers = pytest.mark.parametrize("name", ["gated_delta_net", "kda"])
QWEN = {"head_dim": 16, "num_heads": 2, "num_v_heads": 4, "expand_v": 0.5, "norm_eps": 1e-6}
KIMI = {"head_dim": 16, "num_heads": 2}


@pytest.mark.parametrize(
    ("model_type", "kind", "options"),
    [
        ("qwen3_5", "GatedDeltaNet", QWEN),
        ("qwen4", "GatedDeltaNet", {**QWEN, "output_gate_activation": "sigmoid"}),
        ("kimi_linear", "KimiDeltaAttention", KIMI),
        ("glm5_next", "KimiDeltaAttention", {**KIMI, "lower_bound": -5.0}),
    ],
)
def test_they_equal_the_layers_of_transformers(eager, model_type, kind, options):
    from transformers_models import linear_attention_of, small_model

    theirs = linear_attention_of(small_model(model_type))
    ours = getattr(layers_of(eager), kind)(32, **options, device=eager.place)
    weights = {key: x.numpy() for key, x in theirs.state_dict().items()}
    if model_type == "glm5_next":
        weights["forget_gate.A_log"] = weights["forget_gate.A_log"].reshape(1, 1, -1, 1)
    assert tuple(load(ours, {key: eager.tensor(x) for key, x in weights.items()})) == ([], [])
    expected = results_of(runners.make("torch", "eager", "cpu"), theirs, lambda x: (theirs(x), 0))
    for actual, wanted in zip(results_of(eager, ours, ours), expected, strict=True):
        assert_close(actual.squeeze(), wanted.squeeze(), 1e-4)


@both_layers
def test_no_convolution_equals_one_that_passes_the_token_on(eager, name):
    plain, _ = make(eager, name, use_short_conv=False)
    layer = fresh(eager, name, conv_size=2, conv_bias=False)
    weight = eager.tensor(np.tile(np.float32([0, 1]), (320, 1, 1)))
    load(layer, {**plain.state_dict(), "conv1d.weight": weight})
    x = eager.tensor(X)
    assert_close(eager.array(plain(x)[0]), eager.array(layer(x)[0]), 1e-5)


def test_no_gate_equals_a_constant_one(eager):
    plain, _ = make(eager, "gated_delta_net", use_gate=False)
    halved = fresh(eager, "gated_delta_net", output_gate_activation="sigmoid")
    weight = eager.tensor(np.zeros((256, 32), "float32"))
    load(halved, {**plain.state_dict(), "in_proj_z.weight": weight})
    x = eager.tensor(X)
    assert_close(eager.array(plain(x)[0]), 2 * eager.array(halved(x)[0]), 1e-5)


@both_layers
def test_allow_neg_eigval_doubles_what_the_first_token_writes(eager, name):
    x = eager.tensor(X[:, :1])
    single, double = (make(eager, name, allow_neg_eigval=each)[0](x) for each in (False, True))
    assert_close(eager.array(double[1][1]), 2 * eager.array(single[1][1]), 1e-5)


@both_layers
def test_the_gates_parameters(eager, name):
    layer, prefix = fresh(eager, name), "forget_gate." * (name == "kda")
    weights = weights_of(eager, layer)
    rates, dt = np.exp(weights[f"{prefix}A_log"]), np.logaddexp(0, weights[f"{prefix}dt_bias"])
    assert 1 < rates.min() < 2 < 15 < rates.max() < 16
    assert 0.001 < dt.min() < 0.002 < 0.05 < dt.max() < 0.1
    for each in (layer, copy.deepcopy(layer)):
        marked = [key for key, x in each.named_parameters() if hasattr(x, "_no_weight_decay")]
        assert marked == [f"{prefix}dt_bias", f"{prefix}A_log"]


def test_a_safe_gate_starts_at_a_rate_of_one(eager):
    assert not weights_of(eager, fresh(eager, "kda", safe_gate=True))["forget_gate.A_log"].any()


@pytest.mark.runners(devices=["cpu"])
def test_bad_arguments(eager):
    nn, x = layers_of(eager), eager.tensor(X)
    for make_or_call, message in [
        (lambda: nn.GatedDeltaNet(32, num_v_heads=8), "num_heads must divide num_v_heads = 8"),
        (lambda: nn.GatedDeltaNet(32, 0.3, 8), r"expand_v \* head_dim must be a positive integer"),
        (lambda: nn.GatedDeltaNet(32, mode="fast"), 'GatedDeltaNet: mode must be "chunk" or'),
        (lambda: nn.GatedDeltaNet(32, output_gate_activation="relu"), "output_gate_activation"),
        (lambda: nn.KimiDeltaAttention(32, conv_size=9), "conv_size must be 1 to 8, but is 9"),
        (lambda: nn.KimiDeltaAttention(32, lower_bound=5), "lower_bound must be negative"),
        (lambda: nn.KimiDeltaAttention(32, num_heads=0), "KimiDeltaAttention: num_heads must be"),
        (lambda: nn.KimiDeltaAttention(8)(x), r"x must be \[batch_size, seq_len, 8\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_or_call()
    with pytest.raises(TypeError, match="GatedDeltaNet: state must be a pair of tensors"):
        fresh(eager, "gated_delta_net")(x, x)
