"""A YAML op in Keras: a node of a functional model, which the backend's own host runs."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import keras

from .. import _core, _fallback
from .._spec import Meta
from .._specs import SPECS
from ._arrays import KerasArrays
from ._host import Tensor, dtype_name, is_tensor

_BACKEND = keras.config.backend()
if _BACKEND in ("jax", "torch"):
    importlib.import_module(f"...{_BACKEND}", __name__)


class Op:
    def __init__(self, name: str) -> None:
        self.spec = SPECS[name]

    def call(self, inputs: Sequence[Tensor], attrs: tuple[Any, ...]) -> Sequence[Tensor]:
        spec = self.spec
        spec.check_inputs(inputs, is_tensor, "a Keras tensor")
        if not any(isinstance(x, keras.KerasTensor) for x in inputs):
            return self.run(inputs, attrs)
        node = FusedOp(spec.name, dict(zip(spec.attrs, attrs, strict=True)))
        given = {name: x for name, x in zip(spec.inputs, inputs, strict=True) if x is not None}
        for name, x in given.items():
            if isinstance(x, keras.Variable):
                raise TypeError(
                    f"{spec.public_name}: {name} is a variable, which a functional model would "
                    "take as a constant. Call the op in a layer that owns it"
                )
        outputs = node(
            **{
                name: x if isinstance(x, keras.KerasTensor) else _tensor(x)
                for name, x in given.items()
            }
        )
        return [outputs.get(name) for name in spec.outputs]

    def infer(self, inputs: Sequence[Tensor], attrs: Sequence[Any]) -> list[Meta | None]:
        metas = [
            None
            if x is None
            else ([-1 if size is None else size for size in x.shape], dtype_name(x))
            for x in inputs
        ]
        return _core.find_op(self.spec.name).infer_meta(metas, attrs)

    def run(self, given: Sequence[Tensor], attrs: tuple[Any, ...]) -> Sequence[Tensor]:
        spec, inputs = self.spec, [None if x is None else _tensor(x) for x in given]
        if _BACKEND == "jax":
            from ..jax._op import op_named

            return op_named(spec.name).call(inputs, attrs)
        if _BACKEND == "torch":
            from ..torch import _host, _op

            attrs = attrs if _host.expects_backward(inputs) else spec.without_saving(attrs)
            return _op.Op.by_name[spec.name].call(inputs, attrs)
        metas = self.infer(inputs, attrs)
        _fallback.warn_once(spec.public_name, f"Keras' {_BACKEND} backend")
        return _fallback.run(KerasArrays(), spec, inputs, attrs, metas)


@functools.cache
def op_named(name: str) -> Op:
    return Op(name)


def _tensor(x: Tensor) -> Tensor:
    """A variable comes in its layer's compute dtype."""
    x = x.value if isinstance(x, keras.Variable) else x
    return x if keras.ops.is_tensor(x) else keras.ops.convert_to_tensor(x)


@keras.saving.register_keras_serializable(package="seqfuse")
class FusedOp(keras.Operation):  # type: ignore[misc]
    """Saved models record this class, and the names of the op, its tensors and its attributes."""

    def __init__(self, op: str, attributes: dict[str, Any], name: str | None = None) -> None:
        super().__init__(name=name)
        unknown = [op] if op not in SPECS else sorted(set(attributes) - set(SPECS[op].attrs))
        if unknown:
            raise ValueError(
                f"SeqFuse knows no '{unknown[0]}'. If a newer one saved this model, upgrade SeqFuse"
            )
        self._op, self._attributes = op, {**SPECS[op].defaults, **attributes}

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "op": self._op, "attributes": self._attributes}

    def call(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self._by_name(op_named(self._op).run(*self._arguments(inputs)))

    def compute_output_spec(self, **inputs: Tensor) -> dict[str, Tensor]:
        return self._by_name(
            [
                meta
                and keras.KerasTensor([None if size < 0 else size for size in meta[0]], meta[1])
                for meta in op_named(self._op).infer(*self._arguments(inputs))
            ]
        )

    def _arguments(self, inputs: dict[str, Tensor]) -> tuple[list[Tensor], tuple[Any, ...]]:
        spec = SPECS[self._op]
        values = [self._attributes[name] for name in spec.attrs]
        attrs = tuple(tuple(value) if isinstance(value, list) else value for value in values)
        return [inputs.get(name) for name in spec.inputs], attrs

    def _by_name(self, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
        spec = SPECS[self._op]
        pairs = zip(spec.outputs, outputs, strict=True)
        return {name: y for name, y in pairs if y is not None and name not in spec.intermediate}
