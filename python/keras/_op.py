"""A YAML op in Keras: a node of a functional model, which the backend's own host runs."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import keras

from .. import _core, _fallback
from .._runtime.spec import Meta
from .._runtime.specs import SPECS
from ._arrays import KerasArrays
from ._host import Tensor, dtype_name, is_tensor
from ._masks import Padding, Run, Tensors

_BACKEND = keras.config.backend()
if _BACKEND in ("jax", "torch"):
    importlib.import_module(f"...{_BACKEND}", __name__)


def _read_switch(switch: str) -> str:
    """The backend's TF32 switch. Only two backends run the kernels."""
    if _BACKEND not in ("jax", "torch"):
        return "fp32"
    return importlib.import_module(f"...{_BACKEND}._host", __name__).default_precision(switch)  # type: ignore[no-any-return]


class Op:
    def __init__(self, name: str) -> None:
        self.spec = SPECS[name]

    def call(self, inputs: Sequence[Tensor], attrs: tuple[Any, ...]) -> Sequence[Tensor]:
        spec = self.spec
        spec.check_inputs(inputs, is_tensor, "a Keras tensor")
        given = {name: x for name, x in zip(spec.inputs, inputs, strict=True) if x is not None}
        if any(isinstance(x, keras.KerasTensor) for x in inputs):
            outputs = self.record(given, attrs)
        else:
            outputs = self.run_masked(given, attrs, lambda tensors: self.run(tensors, attrs))
        return [outputs.get(name) for name in spec.outputs]

    def record(self, inputs: Tensors, attrs: tuple[Any, ...]) -> Tensors:
        """Adds a node to a functional model."""
        for name, x in inputs.items():
            if isinstance(x, keras.Variable):
                raise TypeError(
                    f"{self.spec.public_name}: {name} is a variable, which a functional model "
                    "would take as a constant. Call the op in a layer that owns it"
                )
        node = FusedOp(self.spec.name, dict(zip(self.spec.attrs, attrs, strict=True)))
        return node(**self.converted(inputs))

    def run_masked(self, inputs: Tensors, attrs: tuple[Any, ...], run: Run) -> Tensors:
        padding = Padding(self.spec, inputs, dict(zip(self.spec.attrs, attrs, strict=True)))
        inputs = self.converted(inputs)
        if not padding.masks:
            return run(inputs)
        if any(isinstance(x, keras.KerasTensor) for x in inputs.values()):
            return padding.pass_on(run(inputs))  # the node meets the mask again when it runs
        self.infer(inputs, attrs)  # so that an error speaks of the caller's shapes
        return padding.pass_on(padding.run(padding, inputs, run))

    def converted(self, inputs: Tensors) -> Tensors:
        return {name: _tensor(self.spec.public_name, name, x) for name, x in inputs.items()}

    def infer(self, inputs: Tensors, attrs: Sequence[Any]) -> list[Meta | None]:
        metas = [
            None
            if x is None
            else ([size if isinstance(size, int) else -1 for size in x.shape], dtype_name(x))
            for x in map(inputs.get, self.spec.inputs)
        ]
        attrs = self.spec.with_precision(attrs, lambda _: "fp32")  # no shape depends on it
        return _core.find_op(self.spec.name).infer_meta(metas, attrs)

    def by_name(self, outputs: Sequence[Tensor]) -> Tensors:
        pairs = zip(self.spec.outputs, outputs, strict=True)
        return {
            name: y for name, y in pairs if y is not None and name not in self.spec.intermediate
        }

    def run(self, given: Tensors, attrs: tuple[Any, ...]) -> Tensors:
        spec, inputs = self.spec, [given.get(name) for name in self.spec.inputs]
        attrs = tuple(spec.with_precision(attrs, _read_switch))
        if _BACKEND == "jax":
            from ..jax._op import op_named

            return self.by_name(op_named(spec.name).call(inputs, attrs))
        if _BACKEND == "torch":
            from ..torch import _host, _op

            attrs = attrs if _host.expects_backward(inputs) else spec.without_saving(attrs)
            return self.by_name(_op.Op.by_name[spec.name].call(inputs, attrs))
        metas = self.infer(given, attrs)
        _fallback.warn_once(spec.public_name, f"Keras' {_BACKEND} backend")
        return self.by_name(_fallback.run(KerasArrays(), spec, inputs, attrs, metas))


op_named = functools.cache(Op)


def _tensor(op: str, name: str, x: Tensor) -> Tensor:
    """A variable comes in its layer's compute dtype. Integers keep their values."""
    x = x.value if isinstance(x, keras.Variable) else x
    if isinstance(x, keras.KerasTensor) or keras.ops.is_tensor(x):
        return x
    if _BACKEND == "jax":
        from ..jax._op import as_array

        return as_array(op, name, x)
    is_wide = x.dtype.kind in "iu" and (x != x.astype("int32")).any()
    return keras.ops.convert_to_tensor(x, x.dtype.name if is_wide else None)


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

    def __call__(self, **inputs: Tensor) -> Tensors:
        """Reads the masks here, since under a `RematScope` they do not reach `call`."""
        run = super().__call__
        return op_named(self._op).run_masked(inputs, self._attrs(), lambda tensors: run(**tensors))

    def call(self, **inputs: Tensor) -> Tensors:
        return op_named(self._op).run(inputs, self._attrs())

    def compute_output_spec(self, **inputs: Tensor) -> Tensors:
        op = op_named(self._op)
        return op.by_name(
            [
                meta
                and keras.KerasTensor([None if size < 0 else size for size in meta[0]], meta[1])
                for meta in op.infer(inputs, self._attrs())
            ]
        )

    def _attrs(self) -> tuple[Any, ...]:
        values = [self._attributes[name] for name in SPECS[self._op].attrs]
        return tuple(tuple(value) if isinstance(value, list) else value for value in values)
