"""Runs ops through Keras, on the backend that KERAS_BACKEND names."""

import importlib
import tempfile

import keras
import numpy as np

from seqfuse.keras import functional

from .base import BaseRunner

BACKEND = keras.config.backend()
_host = (
    importlib.import_module(f".{BACKEND}_runner", __package__)
    if BACKEND in ("jax", "torch")
    else None
)


def missing_gpu():
    return _host.missing_gpu() if _host else f"the {BACKEND} backend has no kernels"


class OtherBackend(BaseRunner):
    def tf32(self, allowed):
        backend = importlib.import_module(f"runners.{keras.config.backend()}_runner")
        return backend.Runner.tf32(self, allowed)

    def tensor(self, array, requires_grad=False):
        return keras.ops.convert_to_tensor(array, array.dtype.name)

    def array(self, tensor):
        return np.asarray(tensor)

    def run_eager(self, function, inputs, wrt, output_grads):
        tensors = self.tensors(inputs, wrt)
        if BACKEND != "tensorflow":
            return self.arrays(function(**tensors)), None
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch([tensors[name] for name in wrt])
            outputs = tf.function(function, autograph=False)(**tensors)
        used = [
            (y, self.tensor(g))
            for y, g in zip(outputs, output_grads, strict=False)
            if g is not None
        ]
        grads = tape.gradient(
            [y for y, _ in used], [tensors[name] for name in wrt], [g for _, g in used]
        )
        dense = [None if grad is None else tf.convert_to_tensor(grad) for grad in grads]
        return self.arrays(outputs), dict(zip(wrt, self.arrays(dense), strict=True))


class Runner(_host.Runner if _host else OtherBackend):
    host = "keras"
    F = functional

    def run_direct(self, *arguments):
        with keras.device(self.device):
            return self.run_eager(*arguments)

    def run_saved(self, function, inputs, *rest):
        """In a functional model with an open first axis, which is saved and loaded."""
        symbols = {
            name: keras.Input(
                batch_shape=(None, *x.shape[1:]) if x.ndim > 2 else x.shape,
                dtype=x.dtype.name,
                name=name,
            )
            for name, x in inputs.items()
        }
        outputs = function(**symbols)
        model = keras.Model(symbols, {str(i): y for i, y in enumerate(outputs) if y is not None})
        with tempfile.TemporaryDirectory() as folder:
            model.save(f"{folder}/model.keras")
            loaded = keras.saving.load_model(f"{folder}/model.keras")

        def call(**tensors):
            results = loaded(tensors)
            for index, y in results.items():
                promised = outputs[int(index)].shape
                assert all(size in (None, own) for size, own in zip(promised, y.shape, strict=True))
            return tuple(results.get(str(index)) for index in range(len(outputs)))

        return self.run_direct(call, inputs, *rest)
