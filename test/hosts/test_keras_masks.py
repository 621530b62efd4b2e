"""With a Keras mask, each row of a padded batch gives what it gives alone and unpadded."""

import numpy as np
import pytest
import runners
from op_test import assert_close

keras = runners.require_host("keras")

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask  # noqa: E402

import seqfuse.keras as F  # noqa: E402
from seqfuse._runtime.specs import SPECS  # noqa: E402
from seqfuse.keras import _masks  # noqa: E402

ops, layers = keras.ops, keras.layers
BACKEND = keras.config.backend()
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*runs in the framework's own ops", "ignore:.*does not support masking"
)
# Padding on the right, on the left, in the middle, nowhere and everywhere.
MASK = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]], bool)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32") / 2


def tensor(array, mask=None):
    x = ops.convert_to_tensor(array)
    if mask is not None:
        set_keras_mask(x, ops.convert_to_tensor(mask))
    return x


def array(x):
    return ops.convert_to_numpy(x)


def mamba3(t, function=F.fused_mamba3_scan, **options):
    tokens = t["q"], t["k"], t["v"], -ops.abs(t["adt"]), ops.abs(t["dt"]), t["trap"]
    biases = normal(2, 4), normal(2, 4, seed=1)
    y, state = function(*tokens, *biases, t["angles"], normal(2), t["z"], **options)
    return [y], state


def mimo(t, function=F.fused_mamba3_mimo_scan, **options):
    if function is F.fused_mamba3_mimo_scan:
        options |= {"initial_state": mimo_state(t), "output_final_state": True}
    tokens = t["qs"], t["ks"], t["v"], -ops.abs(t["adt"]), ops.abs(t["dt"]), t["trap"]
    y, state = function(*tokens, *normal(5, 2, 3, 4), t["angles"], normal(2), t["z"], **options)
    return [y], state


def mimo_state(t):
    return ops.abs(t["theta"]), t["s"], t["ks_prev"], t["v_prev"]


def mamba2(t, function=F.fused_mamba2_scan, **options):
    if function is F.fused_mamba2_scan:
        options |= {"initial_states": t["s"], "return_final_states": True}
    A = -np.abs(normal(2))
    y, state = function(t["v"], t["beta"], A, t["k"], t["q"], z=t["z"], dt_softplus=True, **options)
    return [y], [state]


def mamba3_state(t):
    """theta is from 0 to 2 pi, as in any state that an op returns."""
    return ops.abs(t["theta"]), t["s"], t["k_prev"], t["v_prev"]


def delta_rule(t, function=F.generalized_delta_rule, **options):
    y, state = function(*[t[name] for name in "rwkvab"], t["s"], **options)
    return [y], [state]


def gated_delta(t, function=F.gated_delta_rule, **options):
    fused = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "A_log": normal(2)}
    if function is F.gated_delta_rule:
        options |= {"initial_state": t["s"], "output_final_state": True}
    y, state = function(t["q"], t["k"], t["v"], t["w"], t["beta"], **fused, **options)
    return [y], [state]


def lstm(t, **options):
    weights = normal(12, 8), normal(12, 3), normal(12), None
    y, h, c, cells = F.fused_lstm(t["x"], *weights, t["h"], t["c"], return_cells=True, **options)
    return [y, cells], [h, c]


def gru(t, **options):
    y, h = F.fused_gru(t["x"], normal(9, 8), normal(9, 3), **options)
    return [y], [h]


def stack(t):
    weights = [(normal(9, inputs, seed=i), normal(9, 3)) for i, inputs in enumerate((8, 8, 6, 6))]
    y, h, _, _ = F.fused_rnn_stack(t["x"], weights, cell="gru", bidirectional=True)
    return [y], [ops.transpose(h, (1, 0, 2))]


def conv(t, function=F.causal_conv1d, **options):
    if function is F.causal_conv1d:
        options |= {"initial_state": t["window"], "output_final_state": True}
    y, state = function(t["x"], normal(8, 3), normal(8), activation="silu", **options)
    return [y], [state]


def shift(t):
    mixed, last = F.fused_token_shift(t["x"], [normal(8), normal(8, seed=1)], t["previous"])
    return mixed, [last]


# Each gives the outputs that hold tokens, and the states.
CASES = {
    "token_shift": shift,
    "conv": conv,
    "gated_norm": lambda t: ([F.fused_gated_rms_norm(t["v"], t["z"], normal(4))], []),
    "lstm": lstm,
    "lstm_reverse": lambda t: lstm(t, reverse=True),
    "gru": gru,
    "gru_reverse": lambda t: gru(t, reverse=True),
    "stack": stack,
    "delta_rule": delta_rule,
    "gated_delta": gated_delta,
    "mamba3": lambda t: mamba3(t, initial_state=mamba3_state(t), output_final_state=True),
    "mamba2": mamba2,
    "mimo": mimo,
    "mamba3_stateless": lambda t: (mamba3(t)[0], []),
    "rope": lambda t: (F.fused_rope(t["q"], t["k"], style="half", offset=3), []),
    "qkv_rope": lambda t: (F.fused_qkv_rope(t["x"], 2, 1, style="half"), []),
    "rotary": lambda t: (F.fused_rotary_position_embedding(t["q"], t["k"], t["v"]), []),
    "tables": lambda t: (
        F.fused_rotary_position_embedding(t["q"], sin=normal(9, 4), cos=normal(9, 4, seed=1))[:1],
        [],
    ),
    "rwkv7_key": lambda t: (F.fused_rwkv7_key(t["k"], t["a"], normal(2, 4), normal(2, 4)), []),
    "rwkv7_value": lambda t: ([F.fused_rwkv7_value(t["v"], t["k"], t["a"], normal(2, 4))], []),
    "rwkv7_gates": lambda t: (
        F.fused_rwkv7_gates(
            *[t["x"]] * 3, *[normal(8), *normal(2, 8, 8)] * 2, *normal(2, 8, 8, seed=1)
        )[:3],
        [],
    ),
    "squared_relu": lambda t: ([F.fused_squared_relu(t["x"])], []),
    "add_norm": lambda t: (F.fused_add_norm(t["v"], t["z"], normal(4)), []),
    "mamba3_split": lambda t: (F.fused_mamba3_split(t["x"], normal(1), *normal(2, 2))[:2], []),
    "rwkv7_output": lambda t: (
        [F.fused_rwkv7_output(*[t[name] for name in "qrkvz"], *normal(3, 2, 4))],
        [],
    ),
    "trapezoid": lambda t: (F.fused_trapezoid_weights(t["trap"], t["dt"]), []),
    "trapezoid_backward": lambda t: (F.bwd_dtrap_ddt(t["trap"], t["dt"], t["adt"], t["adt"]), []),
}
TOKENS = {"x": (8,), "angles": (2, 2), **dict.fromkeys("qrwkvabz", (2, 4)), "beta": (2,)}
TOKENS |= dict.fromkeys(["qs", "ks"], (3, 1, 4))  # with ranks
TIME_LAST = ("adt", "dt", "trap")
STATES = {"h": (3,), "c": (3,), "previous": (8,), "s": (2, 4, 4), "theta": (2, 2)}
STATES |= {"k_prev": (2, 4), "v_prev": (2, 4), "window": (8, 2), "ks_prev": (3, 2, 4)}


def batch(mask=MASK):
    """The padding is NaN."""
    rows, length = mask.shape
    shapes = {name: (rows, length, *shape) for name, shape in TOKENS.items()}
    shapes |= dict.fromkeys(TIME_LAST, (rows, length, 2))
    arrays = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    for x in arrays.values():
        x[~mask] = np.nan
    arrays |= {name: arrays[name].swapaxes(1, 2).copy() for name in TIME_LAST}
    return arrays | {
        name: normal(rows, *shape, seed=i) for i, (name, shape) in enumerate(STATES.items())
    }


def masked(arrays, mask=MASK):
    return {name: tensor(x, None if name in STATES else mask) for name, x in arrays.items()}


def unpadded(arrays, row, mask=MASK):
    axes = dict.fromkeys(TOKENS, 1) | dict.fromkeys(TIME_LAST, 2)
    rows = {name: x[row : row + 1] for name, x in arrays.items()}
    return {
        name: tensor(x.compress(mask[row], axes[name]) if name in axes else x)
        for name, x in rows.items()
    }


def check(name, outputs, states, arrays):
    axis = 2 if name.startswith("trapezoid") else 1
    for row, valid in enumerate(MASK):
        own, own_states = CASES[name](unpadded(arrays, row))
        for y, expected in zip(outputs, own, strict=True):
            assert_close(array(y)[row : row + 1].compress(valid, axis), array(expected), 1e-5)
        for state, expected in zip(states, own_states, strict=True):
            assert_close(array(state)[row : row + 1], array(expected), 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_eager_calls(name):
    arrays = batch()
    outputs, states = CASES[name](masked(arrays))
    check(name, outputs, states, arrays)
    for y in outputs:
        np.testing.assert_array_equal(array(get_keras_mask(y)), MASK)
    assert all(get_keras_mask(state) is None for state in states)


@keras.saving.register_keras_serializable("test")
class WithMask(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True

    def call(self, inputs):
        return inputs[0] + 0

    def compute_mask(self, inputs, previous_mask):
        return inputs[1]


@pytest.mark.parametrize("name", CASES)
def test_a_saved_functional_model(name, tmp_path):
    arrays, mask = batch(), keras.Input((None,), dtype="bool")
    symbols = {
        key: keras.Input(
            x.shape[1:]
            if key in STATES
            else (2, None)
            if key in TIME_LAST
            else (None, *x.shape[2:])
        )
        for key, x in arrays.items()
    }
    attached = {key: x if key in STATES else WithMask()([x, mask]) for key, x in symbols.items()}
    outputs, states = CASES[name](attached)
    assert all(get_keras_mask(y) is not None for y in outputs)
    everything = keras.Model(
        [*symbols.values(), mask], [*outputs, *states, *symbols.values(), mask]
    )
    everything.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    results = loaded.predict([*arrays.values(), MASK], verbose=0)
    check(name, results[: len(outputs)], results[len(outputs) :][: len(states)], arrays)


def test_every_op_has_a_rule():
    forward = {spec.public_name: spec for spec in SPECS.values() if "_grad" not in spec.name}
    del forward["chain_summaries"]  # which only `sequence_group` calls
    assert forward.keys() == _masks._RULES.keys()
    for name, spec in forward.items():
        assert set(_masks._RULES[name][0].split()) <= {*spec.inputs, *spec.outputs}


@keras.saving.register_keras_serializable("test")
class MaskedShift(layers.Layer):
    def build(self, shape):
        self.mu = self.add_weight(shape[-1:], "random_normal")

    def call(self, x):
        return F.fused_token_shift(x, self.mu)[0]


def pooled(middle):
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32")
    x = middle(layers.Embedding(9, 8, mask_zero=True)(ids))
    return keras.Model(ids, layers.GlobalAveragePooling1D()(x))


def rematerialized(x):
    with keras.RematScope("full"):
        return F.fused_token_shift(x, normal(8))[0]


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: F.fused_token_shift(x, normal(8))[0],
        lambda x: MaskedShift()(x),
        lambda x: layers.Dense(3)(gru({"x": x}, reverse=True)[0][0]),
        rematerialized,
    ],
    ids=["node", "layer", "gru", "remat"],
)
def test_an_embeddings_mask_reaches_the_pooling(middle, tmp_path):
    model = pooled(middle)
    model.save(tmp_path / "model.keras")
    expected = array(model(np.array([[3, 5]]))).repeat(3, 0)
    padded = np.array([[3, 5, 0, 0], [0, 0, 3, 5], [3, 0, 5, 0]])
    assert_close(array(model(padded)), expected, 1e-5)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.predict(padded, verbose=0), expected, 1e-5)


@pytest.mark.skipif(BACKEND == "numpy", reason="the numpy backend does not train")
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_padding_does_not_change_training(policy):
    def step(ids):
        keras.config.set_dtype_policy(policy)
        try:
            model = pooled(lambda x: gru({"x": MaskedShift()(x)}, reverse=True)[0][0])
        finally:
            keras.config.set_dtype_policy("float32")
        model.compile(keras.optimizers.SGD(1.0), "mse")
        before = model.get_weights()
        model.train_on_batch(np.array([ids]), np.ones((1, 3), "float32"))
        return [new - old for new, old in zip(model.get_weights(), before, strict=True)]

    for actual, expected in zip(step([0, 3, 0, 5, 0]), step([3, 5]), strict=True):
        assert expected.any()
        assert_close(actual, expected, 1e-5 if policy == "float32" else 1e-2)


def test_time_major_and_head_first():
    arrays = batch()
    (y,), (h,) = gru({"x": tensor(arrays["x"].swapaxes(0, 1), MASK.T)}, time_major=True)
    check("gru", [ops.swapaxes(y, 0, 1)], [h], arrays)
    np.testing.assert_array_equal(array(get_keras_mask(y)), MASK.T)

    by_head = MASK[:, None].repeat(2, 1)
    tokens = {name: tensor(arrays[name].swapaxes(1, 2), by_head) for name in "rwkvab"}
    (y,), states = delta_rule(tokens | {"s": arrays["s"]}, head_first=True)
    check("delta_rule", [ops.swapaxes(y, 1, 2)], states, arrays)
    np.testing.assert_array_equal(array(get_keras_mask(y)), by_head)


def test_a_mask_may_have_the_axes_of_ranks_and_groups():
    arrays = batch()
    tensors = {name: tensor(x) for name, x in arrays.items()}
    tensors["qs"] = tensor(arrays["qs"], MASK[:, :, None, None].repeat(3, 2))
    outputs, states = mimo(tensors)
    check("mimo", outputs, states, arrays)
    np.testing.assert_array_equal(array(get_keras_mask(outputs[0])), MASK[:, :, None].repeat(2, 2))


def test_the_callers_own_lengths_and_mask_hold_too():
    arrays, lengths = batch(), np.array([1, 3, 4, 2, 4], "int32")
    short = np.arange(4) < lengths[:, None]
    for case, options in ((gru, {"sequence_length": lengths}), (delta_rule, {"mask": short})):
        actual, expected = case(masked(arrays), **options), case(masked(arrays, MASK & short))
        for pair in zip(*map(keras.tree.flatten, (actual, expected)), strict=True):
            np.testing.assert_array_equal(*map(array, pair))
    with pytest.raises(Exception, match=r"fused_gru: .*sequence_length"):
        array(gru(masked(arrays), sequence_length=lengths + 1)[0][0])


def test_the_callers_own_positions_stay():
    q, options = normal(5, 4, 2, 4), {"style": "half", "position_ids": np.array([[4, 2, 7, 1]])}
    actual, expected = [F.fused_rope(tensor(q, mask), **options)[0] for mask in (MASK, None)]
    np.testing.assert_array_equal(array(actual), array(expected))


@pytest.mark.parametrize("pool", [False, True], ids=["states", "pool"])
@pytest.mark.parametrize(
    "family", ["conv", "delta_rule", "gated_delta", "mamba2", "mamba3", "mimo"]
)
def test_a_padded_step_keeps_its_state(family, pool):
    mask, options = MASK[:, :1], {"state_indices": np.arange(5)} if pool else {}
    tensors = masked(batch(mask), mask)
    if family == "mamba3":
        expected = CASES[family](tensors)
        actual = mamba3(tensors, F.fused_mamba3_step, state=mamba3_state(tensors), **options)
    elif family == "mimo":
        expected = mimo(tensors)
        actual = mimo(tensors, F.fused_mamba3_mimo_step, state=mimo_state(tensors), **options)
    elif family == "mamba2":
        expected = mamba2(tensors)
        actual = mamba2(tensors, F.fused_mamba2_step, state=tensors["s"], **options)
    elif family == "conv":
        expected = conv(tensors)
        actual = conv(tensors, F.causal_conv1d_step, state=tensors["window"], **options)
    elif family == "gated_delta":
        expected = gated_delta(tensors)
        actual = gated_delta(tensors, F.gated_delta_rule_step, state=tensors["s"], **options)
    else:
        expected = delta_rule(tensors)
        actual = delta_rule(tensors, F.generalized_delta_rule_step, **options)
    for pair in zip(*map(keras.tree.flatten, (actual, expected)), strict=True):
        assert_close(*map(array, pair), 1e-5)
    np.testing.assert_array_equal(array(get_keras_mask(actual[0][0])), mask)


def test_a_step_of_several_tokens_skips_the_masked_ones():
    arrays, saves = batch(), np.arange(5, 25).reshape(5, 4)
    pool = np.concatenate([arrays["s"], np.zeros((20, 2, 4, 4), "float32")])
    rows = {"state_indices": np.arange(5), "save_indices": saves}
    tensors = masked(arrays | {"s": pool})
    outputs, (after,) = delta_rule(tensors, F.generalized_delta_rule_step, **rows)
    lasts = [own[valid][-1] if valid.any() else 4 for own, valid in zip(saves, MASK, strict=True)]
    check("delta_rule", outputs, [array(after)[lasts]], arrays)
    np.testing.assert_array_equal(array(after)[saves].any((2, 3, 4)), MASK)
    np.testing.assert_array_equal(array(get_keras_mask(outputs[0])), MASK)


def test_a_scan_on_a_pool_skips_the_masked_tokens():
    arrays, rows = batch(), np.arange(5)[::-1].copy()
    outputs, (pool,) = delta_rule(masked(arrays | {"s": arrays["s"][rows]}), state_indices=rows)
    check("delta_rule", outputs, [array(pool)[rows]], arrays)


def test_a_convolutions_step_without_a_time_axis_keeps_its_mask():
    valid, state = MASK[:, 0], normal(5, 8, 2)
    y, after = F.causal_conv1d_step(tensor(normal(5, 8), valid), normal(8, 3), state=tensor(state))
    np.testing.assert_array_equal(array(get_keras_mask(y)), valid)
    np.testing.assert_array_equal(array(y).any(1), valid)
    np.testing.assert_array_equal((array(after) != state).any((1, 2)), valid)


def test_a_batch_without_tokens_keeps_its_state():
    x, previous = tensor(normal(5, 0, 8), MASK[:, :0]), normal(5, 8)
    np.testing.assert_array_equal(array(F.fused_token_shift(x, normal(8), previous)[1]), previous)


def test_masks_that_cannot_be_followed_are_refused():
    x = normal(1, 4, 8)
    dt, bounds = normal(1, 2, 4), np.array([0, 1, 4])
    with pytest.raises(ValueError, match=r"weights: trap has a Keras mask, .* cu_seqlens"):
        F.fused_trapezoid_weights(tensor(dt, MASK[:1]), dt, cu_seqlens=bounds)
    with pytest.raises(ValueError, match=r"fused_token_shift: the Keras mask of x .* is \[1, 3\]"):
        F.fused_token_shift(tensor(x, MASK[:1, :3]), normal(8))
