"""Calls a YAML op in Paddle: eagerly, or by adding it to the static program being built."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base import core
from paddle.base.framework import in_dygraph_mode, in_pir_mode
from paddle.base.layer_helper import LayerHelper

from .. import _core, _fallback
from .._runtime import mesh
from .._runtime.attributes import has_no_memory, needs_no_grad
from .._runtime.spec import Meta
from .._runtime.specs import SPECS
from . import eager, gpu_check, places
from .arrays import PaddleArrays, device_of
from .host import (
    Tensor,
    autocasting,
    dtype_name,
    expects_backward,
    is_legacy_static,
    is_tensor,
    meta_of,
    without_autocast,
)

_HAS_MESHES = hasattr(core, "dtensor_to_local")


class Op:
    def __init__(
        self, name: str, registered: str, input_slots: list[str], output_slots: list[str]
    ) -> None:
        """codegen/paddle_registrations.py makes the names, and explains the lean form."""
        self._core = _core.find_op(name)
        self._spec = spec = SPECS[name]
        self._name, self._data_inputs = spec.public_name, spec.data_inputs
        self._differentiable = spec.differentiable
        sources = spec.gradient.sources if spec.gradient else ()
        self._costly = sum({1 << index for source in sources for index in source.only_with})
        self._registered = registered
        self._input_slots = input_slots
        self._output_slots = output_slots
        may_lack = [index for index, slot in enumerate(output_slots) if "@" in slot]
        self.eager = eager.EagerOp(spec, self._custom_op, may_lack)

    def call(self, inputs: tuple[Any, ...], attrs: tuple[Any, ...]) -> Sequence[Tensor | None]:
        if gpu_check.pending:
            gpu_check.warn(inputs[self._data_inputs[0]])
        if len(self._data_inputs) > 1 and autocasting():
            inputs = self._promote(inputs)
        if outputs := self.eager.fast_path(*inputs, *attrs):
            return outputs
        self._spec.check_inputs(inputs, is_tensor, "a Paddle tensor")
        dynamic = in_dygraph_mode()
        if dynamic and self._spec.serves and expects_backward(inputs):
            raise needs_no_grad(self._name, bool(self._spec.overwritten))
        if any(map(_is_dist, inputs)):
            if not _HAS_MESHES:
                raise NotImplementedError(f"{self._name}: distributed tensors need Paddle 3")
            from .auto_parallel import ENGINE

            return mesh.run(
                ENGINE, self._spec, self.call, inputs, attrs, self._infer(inputs, attrs)
            )
        if dynamic:
            self._check_memory(inputs)
            inputs = places.on_one_place(self._spec, inputs)
        device = "ROCm" if eager.ROCM else device_of(inputs[self._data_inputs[0]])
        cause = self._fallback_cause(inputs, attrs)
        if cause or _fallback.forced or device not in ("cpu", "gpu"):
            return self._fall_back(inputs, attrs, device, cause)
        return self.eager.run(inputs, attrs) if dynamic else self._append_op(list(inputs), attrs)

    def _fallback_cause(self, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> str:
        """Why only Paddle's own ops can serve this call, if that is so."""
        for index in self._spec.learnable:
            if _is_trained(inputs[index]):
                return f"{self._spec.inputs[index]} needs a gradient"
        if _in_legacy_control_flow() and self._spec.without_saving(attrs) != attrs:
            return "this Paddle cannot differentiate a custom op in a static loop or branch"
        return ""

    def _check_memory(self, inputs: Sequence[Any]) -> None:
        """Paddle's custom ops take a tensor without memory for None."""
        for name, x in zip(self._spec.inputs, inputs, strict=True):
            if x is None:
                continue
            if x.is_sparse() or x.is_selected_rows():
                raise TypeError(f"{self._name}: {name} must be a dense tensor, but is sparse")
            if not x._is_initialized() and 0 not in x.shape:
                raise has_no_memory(self._name, name)

    def _custom_op(self, absent: int) -> str:
        lean = self._costly and not self._costly & ~absent
        return self._registered + ("__lean" if lean else "")

    def _append_op(self, given: list[Any], attrs: tuple[Any, ...]) -> list[Any]:
        """hosts/paddle/adapter.cc explains the placeholders."""
        # An error inside Paddle 3's program builder would abort the process.
        name, metas = self._custom_op(eager.absent_among(given)), self._infer(given, attrs)
        absent = [slot for slot, meta in zip(self._output_slots, metas, strict=True) if not meta]
        for index in self._differentiable:
            if given[index] is None:
                given[index] = paddle.empty([1], "float32")
                absent.append(self._spec.inputs[index])
        settings = self._spec.settings(attrs)
        if absent or not settings:  # Paddle 3's backward op loses the type of an empty list
            settings = [f"@absent={','.join(slot.partition('@')[0] for slot in absent)}", *settings]
        if in_pir_mode():
            outputs = eager.run_custom_op(name, *given, settings)
        else:
            outputs = self._append_legacy_op(name, given, settings)
        return [output if meta else None for output, meta in zip(outputs, metas, strict=True)]

    def _append_legacy_op(self, name: str, given: list[Any], settings: list[str]) -> list[Any]:
        # Paddle 2.6's backward op fails unless all of its outputs are wanted.
        frozen = [index for index in self._differentiable if given[index].stop_gradient]
        for index in frozen if len(frozen) < len(self._differentiable) else ():
            given[index] = paddle.assign(given[index])
            given[index].stop_gradient = False
        slots = zip(self._input_slots, given, strict=True)
        helper = LayerHelper(name)
        outputs = [helper.create_variable_for_type_inference("float32") for _ in self._output_slots]
        for index, source in self._spec.overwritten.items():
            outputs[index] = given[source]
        helper.append_op(
            type=name,
            inputs={slot: tensor for slot, tensor in slots if tensor is not None},
            outputs=dict(zip(self._output_slots, outputs, strict=True)),
            attrs={"attributes": settings},
        )
        return outputs

    def _infer(self, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> list[Meta | None]:
        return self._core.infer_meta([meta_of(x) for x in inputs], attrs)

    def _fall_back(
        self, inputs: Sequence[Any], attrs: tuple[Any, ...], device: str, cause: str
    ) -> list[Any]:
        metas = self._infer(inputs, attrs)
        _fallback.warn_once(self._name, device, cause)
        with without_autocast():
            outputs = _fallback.run(PaddleArrays(), self._spec, inputs, attrs, metas)
        for index, source in self._spec.overwritten.items():
            outputs[index] = paddle.assign(outputs[index], inputs[source])
        return outputs

    def _promote(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Under `auto_cast`, data inputs of mixed precision meet in float32."""
        data_inputs = [index for index in self._data_inputs if is_tensor(inputs[index])]
        dtypes = {dtype_name(inputs[index]) for index in data_inputs}
        if len(dtypes) < 2 or not dtypes <= {"float16", "bfloat16", "float32"}:
            return inputs
        return tuple(
            [x.cast("float32") if index in data_inputs else x for index, x in enumerate(inputs)]
        )


def _in_legacy_control_flow() -> bool:
    return is_legacy_static() and paddle.static.default_main_program().current_block().idx > 0


def _is_trained(tensor: Any) -> bool:
    """`jit.save` marks all that comes from a program's inputs as needing a gradient."""
    if not expects_backward([tensor]):
        return False
    if in_dygraph_mode() or tensor.persistable:
        return True
    callers = {
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        for frame, _ in traceback.walk_stack(None)
    }
    return ("paddle.jit.api", "save") not in callers


def _is_dist(tensor: Any) -> bool:
    return hasattr(tensor, "is_dist") and bool(tensor.is_dist())
