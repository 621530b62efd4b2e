"""Calls a YAML op in Paddle: eagerly, or by adding it to the static program being built."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle.base import core
from paddle.base.framework import in_dygraph_mode, in_pir_mode
from paddle.base.layer_helper import LayerHelper

from .. import _core, _fallback, _mesh
from .._attributes import needs_no_grad
from .._spec import Meta
from .._specs import SPECS
from . import gpu_check, registry
from .arrays import PaddleArrays, device_of
from .host import Tensor, autocasting, dtype_name, expects_backward, is_tensor

run_custom_op = getattr(paddle._C_ops, "_run_custom_op", None) or core.eager._run_custom_op
_OUR_ERROR = re.compile(r"\[SeqFuse (\w+)\] (.*)")
_ERROR_TYPES = {kind.__name__: kind for kind in (ValueError, TypeError, RuntimeError)}
_ROCM = paddle.is_compiled_with_rocm()
_HAS_MESHES = hasattr(core, "dtensor_to_local")
_gpu_unchecked = paddle.is_compiled_with_cuda()


class _EagerForm(NamedTuple):
    """How to call an op with one choice of its optional inputs."""

    name: str
    omitted: int  # as in `registry.eager_alias`
    passed: list[bool]  # by input
    constant: list[int]  # the given inputs that get no gradient


class Op:
    def __init__(
        self,
        name: str,
        *,
        costly: tuple[int, ...],
        input_slots: list[str],
        output_slots: list[str],
    ) -> None:
        """codegen/paddle_registrations.py explains `costly`, and makes the slots' names."""
        self._full_op = f"seqfuse_{name}"
        self._lean_op = self._full_op + "__lean" * bool(costly)
        self._core = _core.find_op(name)
        place = _core.all_ops().index(self._core)
        self._call_directly = registry.direct_function(place)
        self._are_plain = registry.checking_function(place)
        self._spec = spec = SPECS[name]
        self._name, self._inputs, self._leads = spec.public_name, spec.inputs, spec.leads
        self._differentiable = differentiable = spec.differentiable
        self._constant = [
            i for i in range(len(spec.inputs)) if differentiable and i not in differentiable
        ]
        self._overwritten = spec.overwritten
        self._costly = costly
        self._input_slots = input_slots
        self._output_slots = output_slots
        self._may_lack = [index for index, slot in enumerate(output_slots) if "@" in slot]
        self._eager_forms: dict[tuple[type, ...], _EagerForm] = {}  # by the inputs' types
        self._eager_settings = functools.lru_cache(maxsize=256)(self._short_settings)

    def call(self, inputs: tuple[Any, ...], attrs: tuple[Any, ...]) -> list[Tensor | None]:
        if _gpu_unchecked:
            _warn_about_gpu(inputs[self._leads[0]])
        eager = in_dygraph_mode()
        try:
            if eager and not (self._overwritten or _fallback.forced or _ROCM):
                if not expects_backward(inputs):
                    outputs: list[Tensor | None] | None = self._call_directly(inputs, attrs)
                    if outputs:
                        return outputs
                elif self._are_plain(inputs):
                    return self._run_eagerly(list(inputs), attrs)
            self._spec.check_inputs(inputs, is_tensor, "a Paddle tensor")
            if eager and self._overwritten and expects_backward(inputs):
                raise needs_no_grad(self._name)
            if any(map(_is_dist, inputs)):
                if not _HAS_MESHES:
                    raise NotImplementedError(f"{self._name}: distributed tensors need Paddle 3")
                from .auto_parallel import ENGINE

                return _mesh.run(
                    ENGINE, self._spec, self.call, inputs, attrs, self._infer(inputs, attrs)
                )
            device = "ROCm" if _ROCM else device_of(inputs[self._leads[0]])
            if _fallback.forced or device not in ("cpu", "gpu"):
                return self._fall_back(inputs, attrs, device)
            return (self._run_eagerly if eager else self._append_op)(list(inputs), attrs)
        except TypeError:
            if promoted := self._promote(inputs):
                return self.call(tuple(promoted), attrs)
            raise

    def _custom_op(self, given: list[Any]) -> str:
        for index in self._costly:
            if given[index] is not None:
                return self._full_op
        return self._lean_op

    def _eager_form(self, given: list[Any]) -> _EagerForm:
        absent = sum(1 << index for index, x in enumerate(given) if x is None)
        name, omitted = registry.eager_alias(self._custom_op(given), absent)
        passed = [not omitted >> index & 1 for index in range(len(given))]
        return _EagerForm(name, omitted, passed, [i for i in self._constant if not absent >> i & 1])

    def _short_settings(self, attrs: tuple[Any, ...], omitted: int) -> list[str]:
        """Without the defaults, which only a saved program has to record."""
        spec = self._spec
        each = zip(spec.attrs, attrs, spec.settings(attrs), strict=True)
        own = [setting for name, value, setting in each if value != spec.defaults.get(name)]
        return [f"@omitted={omitted}", *own]

    def _run_eagerly(self, given: list[Any], attrs: tuple[Any, ...]) -> list[Any]:
        types = tuple(map(type, given))
        if not (form := self._eager_forms.get(types)):
            form = self._eager_forms[types] = self._eager_form(given)
        name, omitted, passed, constant = form
        for index in self._overwritten.values():
            if not given[index].is_contiguous():  # Paddle would update a copy
                problem = "is updated in place, so it must be contiguous"
                raise ValueError(f"{self._name}: {self._inputs[index]} {problem}")
        # Paddle would wait for these inputs' gradients, and drop those of their other uses.
        for index in constant:
            if not given[index].stop_gradient:
                given[index] = given[index].detach()
        try:
            outputs: list[Any] = run_custom_op(
                name, *itertools.compress(given, passed), self._eager_settings(attrs, omitted)
            )
        except ValueError as error:
            if ours := _OUR_ERROR.search(str(error)):
                raise _ERROR_TYPES[ours[1]](ours[2]) from None
            raise
        for index in self._may_lack:
            if outputs[index] is not None and not outputs[index].shape:
                outputs[index] = None
        return outputs

    def _append_op(self, given: list[Any], attrs: tuple[Any, ...]) -> list[Any]:
        """hosts/paddle/adapter.cc explains the placeholders."""
        # An error inside Paddle 3's program builder would abort the process.
        name, metas = self._custom_op(given), self._infer(given, attrs)
        absent = [slot for slot, meta in zip(self._output_slots, metas, strict=True) if not meta]
        for index in self._differentiable:
            if given[index] is None:
                given[index] = paddle.empty([1], "float32")
                absent.append(self._inputs[index])
        settings = self._spec.settings(attrs)
        if absent or not settings:  # Paddle 3's backward op loses the type of an empty list
            settings = [f"@absent={','.join(slot.partition('@')[0] for slot in absent)}", *settings]
        if in_pir_mode():
            outputs = run_custom_op(name, *given, settings)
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
        for index, source in self._overwritten.items():
            outputs[index] = given[source]
        helper.append_op(
            type=name,
            inputs={slot: tensor for slot, tensor in slots if tensor is not None},
            outputs=dict(zip(self._output_slots, outputs, strict=True)),
            attrs={"attributes": settings},
        )
        return outputs

    def _infer(self, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> list[Meta | None]:
        return self._core.infer_meta([_meta(x) for x in inputs], attrs)

    def _fall_back(self, inputs: Sequence[Any], attrs: tuple[Any, ...], device: str) -> list[Any]:
        metas = self._infer(inputs, attrs)
        _fallback.warn_once(self._name, device)
        with paddle.amp.auto_cast(enable=False) if autocasting() else contextlib.nullcontext():
            outputs = _fallback.run(PaddleArrays(), self._spec, inputs, attrs, metas)
        for index, source in self._overwritten.items():
            outputs[index] = paddle.assign(outputs[index], inputs[source])
        return outputs

    def _promote(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Under `auto_cast`, data inputs of mixed precision meet in float32."""
        leads = [index for index in self._leads if is_tensor(inputs[index])]
        dtypes = {dtype_name(inputs[index]) for index in leads}
        mixed = len(dtypes) > 1 and dtypes <= {"float16", "bfloat16", "float32"}
        if not mixed or not autocasting():
            return None
        return [x.cast("float32") if index in leads else x for index, x in enumerate(inputs)]


def _is_dist(tensor: Any) -> bool:
    return hasattr(tensor, "is_dist") and bool(tensor.is_dist())


def _meta(tensor: Any) -> tuple[list[int], str] | None:
    return None if tensor is None else (list(tensor.shape), dtype_name(tensor))


def _warn_about_gpu(tensor: Any) -> None:
    global _gpu_unchecked
    if isinstance(tensor, paddle.Tensor) and in_dygraph_mode():
        if not tensor.place.is_gpu_place() or core.is_cuda_graph_capturing():
            return
        problem = gpu_check.gpu_problem(tensor.place.gpu_device_id())
    elif paddle.get_device().startswith("gpu"):
        problem = gpu_check.gpu_problem()
    else:
        return
    _gpu_unchecked = False
    if problem:
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
