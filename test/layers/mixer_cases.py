"""What the tests of the mixing layers share."""

import importlib

import numpy as np
import pytest
from op_test import assert_close

_HEADS = {"head_dim": 8, "num_heads": 4, "num_v_heads": 16, "expand_v": 2}
LAYERS = {
    "first_time_mix": ("RWKV7TimeMix", {"head_dim": 16}),
    "time_mix": ("RWKV7TimeMix", {"head_dim": 16, "layer_id": 2, "gate_rank": 8}),
    "channel_mix": ("RWKV7ChannelMix", {}),
    "mamba3": ("Mamba3", {"d_state": 16, "headdim": 16}),
    "normed_mamba3": (
        "Mamba3",
        {
            "d_state": 8,
            "headdim": 8,
            "ngroups": 2,
            "is_outproj_norm": True,
            "A_activation": "heavy_tail",
        },
    ),
    "mimo": (
        "Mamba3",
        {
            "d_state": 8,
            "headdim": 16,
            "ngroups": 2,
            "is_outproj_norm": True,
            "is_mimo": True,
            "A_activation": "heavy_tail",
        },
    ),
    "mamba2": ("Mamba2", {"d_state": 8, "headdim": 8, "ngroups": 2}),
    "gated_delta_net": ("GatedDeltaNet", _HEADS),
    "kda": ("KimiDeltaAttention", {**_HEADS, "conv_size": 3, "conv_bias": True, "lower_bound": -5}),
}
# These take the other branches of a layer above, and run only in the tests that name them.
VARIANTS = {
    "mamba2_with_mlp": (
        "Mamba2",
        {
            "d_state": 8,
            "headdim": 8,
            "d_ssm": 40,
            "D_has_hdim": True,
            "rmsnorm": False,
            "dt_limit": (0.4, 0.9),
            "bias": True,
            "conv_bias": False,
        },
    ),
    "plain_mimo": ("Mamba3", {"d_state": 8, "headdim": 16, "is_mimo": True, "mimo_rank": 3}),
}
each_layer = pytest.mark.parametrize("name", LAYERS)
each_variant = pytest.mark.parametrize("name", LAYERS | VARIANTS)
X = np.random.default_rng(0).standard_normal((2, 21, 32), "float32")


def layers_of(runner):
    if not runner.own_kernels_work:
        pytest.skip("this Paddle's own GPU kernels cannot run a layer")
    return importlib.import_module(
        f"seqfuse.{'incubate' if runner.host == 'paddle' else 'torch'}.nn"
    )


def fresh(runner, name, **more):
    kind, options = (LAYERS | VARIANTS)[name]
    return getattr(layers_of(runner), kind)(32, **{"device": runner.place, **options, **more})


def caller(layer):
    """A function from x to the layer's output and state."""

    def call(x, **options):
        results = layer(x, x, **options) if hasattr(layer, "ln_x") else layer(x, **options)
        return results[0], results[-1]

    return call


def make(runner, name, **more):
    """The layer with the same random weights in every host, and a function that calls it."""
    layer, random = fresh(runner, name, **more), np.random.default_rng(1)
    weights = layer.state_dict()
    for key, value in sorted(layer.named_parameters()):
        weights[key] = runner.tensor(random.standard_normal(tuple(value.shape), "float32") / 4)
    assert tuple(load(layer, weights)) == ([], [])
    return layer, caller(layer)


def load(layer, weights):
    return (getattr(layer, "set_state_dict", None) or layer.load_state_dict)(weights)


def weights_of(runner, layer):
    return {key: runner.array(x).astype("float64") for key, x in layer.named_parameters()}


def results_of(runner, layer, call):
    """The output, and the gradients of the input and of every parameter."""
    x = runner.tensor(X, requires_grad=True)
    y, _ = call(x)
    parameters = [value for _, value in sorted(layer.named_parameters())]
    seed = runner.tensor(X.astype(runner.array(y).dtype))
    return runner.arrays([y, *runner.gradients([y], [x, *parameters], [seed])])


def assert_same_results(actual, expected):
    for ours, wanted in zip(actual, expected, strict=True):
        assert_close(ours, wanted, 1e-5)
