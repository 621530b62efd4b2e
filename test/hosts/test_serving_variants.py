"""The serving variants give the eager kernels' results in every mode and in the fallback."""

import os

import numpy as np
import pytest
import runners
from op_test import assert_close

import seqfuse

HEADS, DIM, ROWS = 2, 4, 7
_HEAD, _MATRIX = (HEADS, DIM), (HEADS, DIM, DIM)
_MAMBA3 = {"v": _HEAD, "adt": (HEADS,), "dt": (HEADS,), "trap": (HEADS,), "angles": (HEADS, 1)}
# The scan, the step, the shapes of a token, of the parameters and of the states, and the options.
OPS = {
    "rwkv7": (
        ("generalized_delta_rule", "generalized_delta_rule_step"),
        (dict.fromkeys("rwkvab", _HEAD), {}, [_MATRIX]),
        {"head_first": True},
    ),
    "gated": (
        ("gated_delta_rule", "gated_delta_rule_step"),
        ({**dict.fromkeys("qkvg", _HEAD), "beta": (HEADS,)}, {"A_log": (HEADS,)}, [_MATRIX]),
        {"use_gate_in_kernel": True},
    ),
    "mamba2": (
        ("fused_mamba2_scan", "fused_mamba2_step"),
        ({**dict.fromkeys("xBC", _HEAD), "dt": (HEADS,)}, {"A": (HEADS,)}, [_MATRIX]),
        {},
    ),
    "mamba3": (
        ("fused_mamba3_scan", "fused_mamba3_step"),
        (
            {"q": _HEAD, "k": _HEAD, **_MAMBA3},
            {"q_bias": _HEAD, "k_bias": _HEAD},
            [(HEADS, 1), _MATRIX, _HEAD, _HEAD],
        ),
        {},
    ),
    "mimo": (
        ("fused_mamba3_mimo_scan", "fused_mamba3_mimo_step"),
        (
            {"q": (3, *_HEAD), "k": (3, *_HEAD), **_MAMBA3},
            dict.fromkeys(["q_bias", "k_bias", "mimo_v", "mimo_out"], (HEADS, 3, DIM)),
            [(HEADS, 1), _MATRIX, (3, *_HEAD), _HEAD],
        ),
        {"mimo_z": None},
    ),
    "conv": (
        ("causal_conv1d", "causal_conv1d_step"),
        ({"x": (DIM,)}, {"weight": (DIM, 3)}, [(DIM, 2)]),
        {},
    ),
    "shift": (("fused_token_shift",) * 2, ({"x": (DIM,)}, {"mu": (DIM,)}, [(DIM,)]), {}),
}
_STATE_NAMES = {"fused_mamba2_scan": "initial_states", "fused_token_shift": "previous"}
# The batch's shape, the pool's rows and the other arguments.
CALLS = {
    "packed": (
        (1, 200),
        ROWS,
        {
            "cu_seqlens": [0, 3, 3, 68, 133, 139],
            "state_indices": [4, 0, -1, 2, 6],
            "has_initial_state": [True, False, True, True, False],
            "mask": [np.arange(200) % 5 > 0],
            "snapshot_every": 64,
        },
    ),
    "no_pool": ((2, 130), 2, {"has_initial_state": [False, True], "snapshot_every": 64}),
    "saved": (
        (4, 3),
        ROWS,
        {
            "state_indices": [1, -1, 1, 5],
            "save_indices": [[0, -1, 2], [0, 1, 99], [-1, -1, 3], [6, 5, -1]],
        },
    ),
}


def prepare(runner, name, batch, rows, arguments, state_dtype="float32"):
    """A function that returns y, the states and any snapshots, its inputs, and the pools' names."""
    ops, (tokens, parameters, states), options = OPS[name]
    op, random = ops["save_indices" in arguments], np.random.default_rng(0)
    shapes = {key: (*batch, *shape) for key, shape in tokens.items()} | parameters
    inputs = {key: random.uniform(-0.5, 0.5, x).astype("float32") for key, x in shapes.items()}
    for key in inputs.keys() & {"dt", "beta", "A", "adt"}:
        inputs[key] = np.abs(inputs[key]) * (-1 if key in ("A", "adt") else 1)
    for key in tokens:
        if "cu_seqlens" in arguments:
            inputs[key][:, arguments["cu_seqlens"][-1] :] = np.nan
        if name == "rwkv7" or (len(states) == 4 and key in ("adt", "dt", "trap")):
            inputs[key] = inputs[key].swapaxes(1, 2).copy()
    parts = [f"state{index}" for index in range(len(states))]
    for part, shape in zip(parts, states, strict=True):
        inputs[part] = random.uniform(0.1, 1, (rows, *shape)).astype(state_dtype)
    inputs |= {key: np.array(x) for key, x in arguments.items() if isinstance(x, list)}
    options = options | {key: x for key, x in arguments.items() if key not in inputs}
    keyword = "state" if op.endswith("_step") else _STATE_NAMES.get(op, "initial_state")
    if keyword.startswith("initial"):
        options["return_final_states" if name == "mamba2" else "output_final_state"] = True
    public, others = getattr(runner.F, op), [key for key in inputs if key not in parts]

    def function(**tensors):
        given = {key: tensors[key] for key in others}
        given[keyword] = [tensors[key] for key in parts] if len(parts) > 1 else tensors[parts[0]]
        y, *rest = public(**given, **options)
        return (y, *[x for each in rest for x in (each if len(parts) > 1 else [each])])

    return function, inputs, parts if "state_indices" in arguments else []


def assert_same_as_the_kernels(runner, function, inputs, pools, tolerance=1e-5):
    plain = runners.make(
        runner.host, "direct" if runner.host == "keras" else "eager", runner.device
    )
    backend = os.environ["KERAS_BACKEND"] if runner.host == "keras" else runner.host
    pools = pools if backend in ("paddle", "torch") else []  # the others' arrays never change
    with seqfuse.force_fallback(False):
        expected = plain.run_in_place(function, inputs, pools)
    actual = runner.run_in_place(function, inputs, pools)
    assert len(actual) == len(expected)
    for ours, wanted in zip(actual, expected, strict=True):
        assert (ours.dtype, np.isfinite(wanted).all()) == (wanted.dtype, True)
        assert_close(ours, wanted.astype("float64"), tolerance)


@pytest.mark.runners(hosts=["torch"], modes=["fallback"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", OPS)
def test_the_fallback(runner, name, call):
    assert_same_as_the_kernels(runner, *prepare(runner, name, *CALLS[call]))


@pytest.mark.runners(
    hosts=["paddle", "torch", "jax", "keras"],
    modes=["to_static", "sot", "static", "compile", "opcheck", "jit", "direct", "saved"],
)
@pytest.mark.parametrize(
    "call", ["packed", "saved", pytest.param("no_pool", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize(
    "name", ["mamba3", *[pytest.param(x, marks=pytest.mark.thorough) for x in OPS if x != "mamba3"]]
)
def test_every_mode(runner, name, call):
    assert_same_as_the_kernels(runner, *prepare(runner, name, *CALLS[call]))


@pytest.mark.runners(hosts=["paddle", "jax"], modes=["fallback"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "name", ["conv", *[pytest.param(x, marks=pytest.mark.thorough) for x in OPS if x != "conv"]]
)
def test_the_fallback_in_the_other_frameworks(runner, name, call):
    if runner.host == "jax":
        runner.mode = "jit"  # or each of its many ops is compiled apart
    assert_same_as_the_kernels(runner, *prepare(runner, name, *CALLS[call]))


@pytest.mark.runners(hosts=["torch"], modes=["fallback"])
@pytest.mark.parametrize("call", ["packed", "saved"])
@pytest.mark.parametrize("name", ["gated", "conv", "shift"])
def test_the_fallback_with_a_half_pool(runner, name, call):
    assert_same_as_the_kernels(runner, *prepare(runner, name, *CALLS[call], "float16"), 2e-3)


BAD_SAVES = {
    "must not repeat a row, but has 3 twice": [[3, -1], [-1, 3], [4, 5]],
    "another sequence starts from, but has 1": [[1, -1], [-1, 3], [4, 5]],
    "below pool_size = 7, but has 7": [[7, 3], [-2, 6], [4, 5]],
}


@pytest.mark.runners(hosts=["torch"], modes=["eager", "fallback"], devices=["cpu"])
@pytest.mark.parametrize("message", BAD_SAVES)
def test_bad_saves_raise_or_spoil_only_their_sequences(runner, message, monkeypatch):
    arguments = {"state_indices": [0, 1, 2], "save_indices": BAD_SAVES[message]}
    function, inputs, pools = prepare(runner, "gated", (3, 2), ROWS, arguments)
    with pytest.raises(ValueError, match=f"gated_delta_rule_step: save_indices .*{message}"):
        runner.run_in_place(function, inputs, pools)
    if runner.mode == "fallback":  # as on a device whose indices it cannot read
        monkeypatch.setattr("seqfuse._fallback.Call.check", lambda *_: None)
        y, pool = runner.run_in_place(function, inputs, pools)
        assert np.isnan(y[:2]).all()
        assert np.isfinite(y[2]).all()
        assert np.flatnonzero((pool != inputs["state0"]).any((1, 2, 3))).tolist() == [4, 5]


@pytest.mark.runners(hosts=["paddle", "torch"], modes=["eager", "fallback"])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_needs_a_gradient_raises(runner, call):
    function, inputs, _ = prepare(runner, "mamba2", *CALLS[call])
    function(**runner.tensors(inputs, ()))
    with pytest.raises(RuntimeError, match="has no gradient, but an input needs one"):
        function(**runner.tensors(inputs, ["x"]))


@runners.kernels_in_paddle_and_torch
def test_a_pool_is_updated_again_and_again_beside_a_parameter(runner):
    function, inputs, _ = prepare(runner, "conv", *CALLS["saved"])
    tensors = runner.tensors(inputs, ["weight"])
    for _ in range(3):
        with runners.require_host(runner.host).no_grad():
            results = function(**tensors)
        assert not any(
            x.requires_grad if runner.host == "torch" else not x.stop_gradient for x in results
        )


@pytest.mark.runners(hosts=["jax"], modes=["jit"])
@pytest.mark.parametrize("call", ["packed", "saved"])
def test_a_donated_pool_keeps_its_memory(runner, call):
    jax = runners.require_host("jax")
    function, inputs, pools = prepare(runner, "mamba3", *CALLS[call])
    expected, _ = runner.run(function, inputs)
    others = {key: jax.numpy.array(runner.tensor(x)) for key, x in inputs.items()}
    donated = {key: others.pop(key) for key in pools}
    addresses = [pool.unsafe_buffer_pointer() for pool in donated.values()]
    step = jax.jit(lambda donated, others: function(**donated, **others), donate_argnums=0)
    actual = step(donated, others)
    assert [pool.unsafe_buffer_pointer() for pool in actual[1:5]] == addresses
    for ours, wanted in zip(runner.arrays(actual), expected, strict=True):
        np.testing.assert_array_equal(ours, wanted)
