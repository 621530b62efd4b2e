"""The mixing layers under tools that hook, copy or replace modules."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import runners
from mixer_cases import X, caller, each_layer, fresh, make, weights_of
from op_test import assert_close

pytestmark = runners.kernels_in_paddle_and_torch
in_torch = pytest.mark.runners(hosts=["torch"])


def output_of(runner, layer):
    return runner.array(caller(layer)(runner.tensor(X))[0])


def with_weight(layer):
    return [module for module in layer.modules() if hasattr(module, "weight")]


def pickled(runner, layer):
    if runner.host == "paddle" and runners.require_host("paddle").__version__ < "3.3":
        pytest.skip("Paddle cannot pickle a parameter before 3.3")
    return pickle.loads(pickle.dumps(layer))


@each_layer
def test_a_sublayers_parameters_are_read_only_while_it_is_called(eager, name):
    layer, _ = make(eager, name)
    expected = output_of(eager, layer)
    for child in layer.children():
        own = dict(child._parameters)
        child.register_forward_pre_hook(lambda child, _, own=own: child._parameters.update(own))
        child._parameters.clear()
    np.testing.assert_array_equal(output_of(eager, layer), expected)


@each_layer
@in_torch
@pytest.mark.parametrize("tool", ["cpu_offload", "disk_offload", "dispatch_model"])
def test_offloading(eager, name, tool, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    layer, _ = make(eager, name)
    expected = output_of(eager, layer)
    model = runners.require_host("torch").nn.ModuleList([layer, fresh(eager, name)])
    if tool == "cpu_offload":
        accelerate.cpu_offload(model, eager.place)
    elif tool == "disk_offload":
        accelerate.disk_offload(model, tmp_path, eager.place)
    else:
        places = {"0": "disk", "1": 0 if eager.device == "gpu" else "cpu"}
        accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    for _ in range(2):
        assert all(parameter.is_meta for parameter in layer.parameters())
        assert_close(output_of(eager, layer), expected, 1e-6)


@each_layer
@in_torch
def test_pruned_weights_follow_their_updates(eager, name):
    from torch.nn.utils import prune

    (layer, _), (plain, _) = make(eager, name), make(eager, name)
    for child, other in zip(with_weight(layer), with_weight(plain), strict=True):
        prune.l1_unstructured(child, "weight", 0.25)
        child.weight_orig.detach().mul_(2)
        other.weight.detach().mul_(2 * child.weight_mask)
    np.testing.assert_array_equal(output_of(eager, layer), output_of(eager, plain))


@each_layer
@in_torch
def test_the_projections_are_exactly_pytorchs_linear(eager, name):
    linear = runners.require_host("torch").nn.Linear
    matrices = [child for child in with_weight(fresh(eager, name)) if child.weight.ndim == 2]
    assert {type(child) for child in matrices} == {linear}


@each_layer
@in_torch
def test_a_deleted_layer_frees_its_weights_at_once(eager, name):
    gc.disable()
    try:
        weights = [weakref.ref(each) for each in fresh(eager, name).parameters()]
        assert {each() for each in weights} == {None}
    finally:
        gc.enable()


@each_layer
@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
def test_a_copy_is_equal_and_independent(eager, name, way):
    layer, _ = make(eager, name)
    before = weights_of(eager, layer)
    twin = copy.deepcopy(layer) if way == "deepcopy" else pickled(eager, layer)
    np.testing.assert_array_equal(output_of(eager, twin), output_of(eager, layer))
    for child in twin.children():
        child.reset_parameters()
    np.testing.assert_equal(weights_of(eager, layer), before)
    assert all((x != before[key]).any() for key, x in weights_of(eager, twin).items() if "." in key)


def test_no_weight_decay_stays_on_dt_bias_and_d(eager):
    layer = fresh(eager, "mamba3", layer_idx=3, chunk_size=16)
    assert (layer.layer_idx, layer.chunk_size) == (3, 16)
    layers = [layer, copy.deepcopy(layer), fresh(eager, "mamba3").to(dtype=layer.D.dtype)]
    if eager.host == "torch":
        emptied, assigned = (fresh(eager, "mamba3", device="meta") for _ in range(2))
        assigned.load_state_dict(layer.state_dict(), assign=True)
        layers += [emptied.to_empty(device=eager.place), assigned, pickled(eager, layer)]
    for each in layers:
        marked = [
            key for key, x in each.named_parameters() if getattr(x, "_no_weight_decay", False)
        ]
        assert marked == ["dt_bias", "D"]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("time_mix", ["32, head_dim=16, layer_id=2", "(ln_x): OutputNorm(2, 32, eps=0.00064)"]),
        ("channel_mix", ["intermediate_size=128", "Linear(in_features=32, out_features=128"]),
        ("mamba3", ["d_state=16", "A_activation='softplus'", "FusedNorm([16], eps=1e-05)"]),
        ("mimo", ["mimo_rank=4", "FusedNorm([4, 16], eps=1e-05)"]),
        ("mamba2", ["d_ssm=64", "group_size=32, norm_before_gate=False"]),
        ("gated_delta_net", ["num_v_heads=16", "GatedRMSNorm(16, eps=1e-05, activation='silu')"]),
        ("kda", ["head_k_dim=8", "ShortConvolution(320, width=3, bias=True)", "lower_bound=-5.0"]),
    ],
)
def test_repr(eager, name, parts):
    text = repr(fresh(eager, name))
    assert [part for part in parts if part not in text] == []
