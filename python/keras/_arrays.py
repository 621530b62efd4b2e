"""Keras' own ops, as the fallback needs them on the backends that have no host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from .._fallback.arrays import Arrays, Step, Tensors
from ._host import Tensor, dtype_name


class KerasArrays(Arrays):
    ops = keras.ops
    dtype = staticmethod(dtype_name)
    cast = staticmethod(keras.ops.cast)
    detach = staticmethod(keras.ops.stop_gradient)

    def constant(self, values: Sequence[float], dtype: str, like: Tensor) -> Tensor:
        return keras.ops.convert_to_tensor(np.array(values, dtype), dtype)

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return keras.ops.arange(count, dtype="int32")

    def read(self, x: Tensor) -> NDArray[Any] | None:
        return x if isinstance(x, np.ndarray) else None

    def has_float64(self, like: Tensor) -> bool:
        return keras.config.backend() in ("numpy", "tensorflow")

    def shape(self, x: Tensor) -> list[Any]:
        return list(keras.ops.shape(x))

    def scan(self, step: Step, state: Tensors, tokens: Tensors) -> tuple[Tensors, Tensors]:
        """On TensorFlow, Keras' own scan wants outputs that are shaped like the state."""
        if keras.config.backend() != "tensorflow":
            return super().scan(step, state, tokens)
        import tensorflow as tf

        def body(time: Tensor, before: Tensors, arrays: Tensors) -> tuple[Tensor, Tensors, Tensors]:
            after, outputs = step(before, tuple(x[time] for x in tokens))
            after = tuple(tf.ensure_shape(x, y.shape) for x, y in zip(after, before, strict=True))
            return (
                time + 1,
                after,
                tuple(x.write(time, y) for x, y in zip(arrays, outputs, strict=True)),
            )

        length = self.shape(tokens[0])[0]
        _, firsts = step(state, tuple(x[0] for x in tokens))
        arrays = tuple(tf.TensorArray(y.dtype, length, element_shape=y.shape) for y in firsts)
        _, state, arrays = tf.while_loop(
            lambda time, *_: time < length, body, (0, state, arrays), maximum_iterations=length
        )
        return state, tuple(array.stack() for array in arrays)
