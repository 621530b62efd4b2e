"""Keras models on SeqFuse's ops. A process has one backend, so the others get their own."""

import importlib.util
import os
from unittest import mock

import numpy as np
import pytest
import runners
from op_test import assert_close
from processes import ROOT, run

keras = runners.require_host("keras")

import seqfuse.keras as F  # noqa: E402
from seqfuse.keras._op import FusedOp  # noqa: E402

BACKEND = keras.config.backend()
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((16, 12, 8)).astype("float32")
trains = pytest.mark.skipif(BACKEND == "numpy", reason="the numpy backend does not train")
pytestmark = pytest.mark.filterwarnings("ignore:.*runs in the framework's own ops")


@keras.saving.register_keras_serializable("test")
class Shift(keras.layers.Layer):
    def build(self, shape):
        self.mu = self.add_weight(shape[-1:], "random_normal")

    def call(self, x):
        return F.fused_token_shift(x, self.mu)[0]


def functional_model(layer=Shift):
    keras.utils.set_random_seed(0)
    x = keras.Input((None, 8))
    mixed = layer()(x)
    r, k, v = F.fused_qkv_rope(keras.layers.Dense(48)(mixed), 2, 2, style="half", offset=[3])
    w, a = (keras.layers.EinsumDense("btc,chd->bthd", (None, 2, 8))(mixed) for _ in range(2))
    y, state = F.generalized_delta_rule(r, w, k, v, -0.1 * a, 0.1 * a, decay="logit", scale=0.1)
    assert (y.shape, state.shape, state.dtype) == ((None, None, 2, 8), (None, 2, 8, 8), "float32")
    return keras.Model(x, keras.layers.EinsumDense("bthd,hdc->btc", (None, 8))(y))


@trains
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_functional_model_fits_and_is_saved_and_loaded(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    try:
        model = functional_model()
    finally:
        keras.config.set_dtype_policy("float32")
    model.compile(keras.optimizers.Adam(0.02), "mse")
    before = [np.array(keras.ops.convert_to_numpy(weight)) for weight in model.weights]
    losses = model.fit(X, X, batch_size=8, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    for old, weight in zip(before, model.weights, strict=True):
        assert not np.array_equal(old, keras.ops.convert_to_numpy(weight))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(*(each.predict(X[:3, :7], verbose=0) for each in (loaded, model)))


def test_a_model_saved_by_version_0_1_loads():
    model = keras.saving.load_model(ROOT / "test/data/saved_0.1_keras/model.keras")
    expected = np.load(ROOT / "test/data/saved_0.1_keras/output.npy")
    assert_close(model.predict(X[:2], verbose=0), expected, 1e-5)


def test_a_saved_op_may_lack_attributes_but_not_have_unknown_ones():
    q = np.ones((1, 2, 1, 2), "float32")
    outputs = (
        FusedOp("fused_rope", {"style": "half"})(q=q)["out_q"],
        F.fused_rope(q, style="half")[0],
    )
    np.testing.assert_array_equal(*map(keras.ops.convert_to_numpy, outputs))
    with pytest.raises(ValueError, match=r"knows no 'twist'.* upgrade SeqFuse"):
        FusedOp("fused_rope", {"style": "half", "twist": 1})


def test_a_bad_symbolic_shape_is_named_when_the_model_is_built():
    with pytest.raises(ValueError, match=r"fused_rope: k must be .* head_dim = 8 \(from q\)"):
        F.fused_rope(keras.Input((None, 2, 8)), keras.Input((None, 2, 6)), style="half")


def test_a_variable_outside_a_layer_is_refused():
    with pytest.raises(TypeError, match=r"mu0 is a variable, .* Call the op in a layer"):
        F.fused_token_shift(keras.Input((None, 8)), keras.Variable(np.ones(8, "float32")))


@pytest.mark.parametrize("symbolic", [False, True], ids=["eager", "functional"])
@pytest.mark.parametrize(
    "options",
    [{"position_ids": np.array([[2**32]])}, {"offset": [2**32]}, {"offset": np.array([2**32])}],
    ids=["position_ids", "list", "array"],
)
def test_integers_beyond_32_bits_keep_their_value_or_are_refused(options, symbolic):
    def turned():
        q = np.ones((1, 1, 1, 2), "float32")
        x = keras.Input(batch_shape=q.shape) if symbolic else q
        y = F.fused_rope(x, style="half", **options)[0]
        return keras.ops.convert_to_numpy(keras.Model(x, y)(q) if symbolic else y)

    if BACKEND == "jax":
        message = f"fused_rope: {next(iter(options))}s? must fit in int32"
        jax = importlib.import_module("jax")
        with jax.enable_x64(False), pytest.raises(ValueError, match=message):
            turned()
    sin, cos = np.sin(2.0**32), np.cos(2.0**32)
    assert_close(turned().ravel(), np.array([cos - sin, cos + sin]), 1e-5)


@trains
def test_a_layer_written_for_rwkv_ops_trains_alike():
    with mock.patch.dict(os.environ, KERNEL_TYPE="native"):
        theirs = pytest.importorskip("rwkv_ops.rwkv7_kernel.native_keras_op")

    def losses(package):
        class Mix(keras.layers.Layer):
            def build(self, shape):
                self.kernel = self.add_weight(
                    (6, shape[-1], 2, 4), keras.initializers.RandomNormal(0, 0.15, 0)
                )

            def call(self, x):
                r, w, k, v, a, b = keras.ops.unstack(
                    keras.ops.einsum("btc,nchd->nbthd", x, self.kernel)
                )
                y, _ = package.generalized_delta_rule(
                    r=r, w=w, k=k, v=v, a=a, b=b, initial_state=None
                )
                return keras.ops.reshape(y, keras.ops.shape(x))

        model = keras.Sequential([keras.Input((12, 8), 8), Mix()])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return np.array(
            model.fit(X, X, batch_size=8, epochs=3, shuffle=False, verbose=0).history["loss"]
        )

    assert_close(losses(F), losses(theirs), 1e-5)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="this is one of the other backends")
@pytest.mark.parametrize("backend", ["jax", "numpy", "tensorflow"])
def test_the_other_backends(backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    ops = sorted(map(str, ROOT.glob("test/legacy_test/test_[fg]*.py")))
    chosen = "keras-saved-cpu or test_keras_host or test_keras_masks"
    output, _ = run(
        "-m",
        "pytest",
        "-q",
        "--host=keras",
        __file__,
        ROOT / "test/hosts/test_keras_masks.py",
        *ops,
        "-k",
        chosen,
        KERAS_BACKEND=backend,
        PYTEST_XDIST_WORKER=None,
    )
    assert " passed" in output


def test_a_sequence_group_is_refused():
    x = np.ones((1, 3, 4), "float32")
    with pytest.raises(NotImplementedError, match="fused_token_shift: Keras has no sequence_group"):
        F.fused_token_shift(x, x[0, 0], sequence_group="time")
