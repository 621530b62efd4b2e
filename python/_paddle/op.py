"""Calls a YAML op in Paddle: eagerly, or by adding it to the static program being built."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle.base import core
from paddle.base.framework import in_dygraph_mode, in_pir_mode
from paddle.base.layer_helper import LayerHelper
from paddle.utils.cpp_extension import extension_utils

from .. import _core
from .._attributes import wrong_type
from . import build, gpu_check
from .host import TENSOR_TYPES, Tensor, autocasting, dtype_name

extension_utils.load_op_meta_info_and_register_op(str(build.adapter()))

_run_custom_op = getattr(paddle._C_ops, "_run_custom_op", None) or core.eager._run_custom_op
_OUR_ERROR = re.compile(r"\[SeqFuse (\w+)\] (.*)")
_ERROR_TYPES = {kind.__name__: kind for kind in (ValueError, TypeError, RuntimeError)}
_gpu_unchecked = paddle.is_compiled_with_cuda()


class Variant(NamedTuple):
    """A registered custom op. The dicts map Paddle's names to indices in the YAML's order."""

    name: str
    inputs: dict[str, int]
    outputs: dict[str, int]


class Op:
    def __init__(
        self,
        name: str,
        *,
        inputs: tuple[str, ...],
        optional: tuple[str, ...],
        attrs: tuple[str, ...],
        output_count: int,
        leads: tuple[int, ...],
        differentiable: tuple[int, ...],
        switches: tuple[int, ...],
        variants: dict[tuple[bool, ...], Variant],
    ) -> None:
        """`variants` is keyed by which of the inputs at `switches` are given."""
        self._name = name
        self._core = _core.find_op(name)
        self._inputs = inputs
        self._accepted = [
            (*TENSOR_TYPES, type(None)) if n in optional else TENSOR_TYPES for n in inputs
        ]
        self._attrs = attrs
        self._output_count = output_count
        self._leads = leads
        self._differentiable = differentiable
        self._switches = switches
        self._variants = variants
        self._settings = functools.lru_cache(maxsize=256)(self._format)

    def call(self, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> list[Tensor | None]:
        if not all(map(isinstance, inputs, self._accepted)):
            self._reject(inputs)
        if _gpu_unchecked:
            _warn_about_gpu(inputs[self._leads[0]])
        variant = self._variants[tuple([inputs[index] is not None for index in self._switches])]
        given = [inputs[index] for index in variant.inputs.values()]
        try:
            if in_dygraph_mode():
                results = _run_eagerly(variant.name, given, self._settings(attrs))
            else:
                # An error inside Paddle 3's program builder would abort the process.
                self._core.infer_meta([_meta(tensor) for tensor in inputs], attrs)
                results = self._append_op(variant, given, self._settings(attrs))
        except TypeError:
            if promoted := self._promote(inputs):
                return self.call(promoted, attrs)
            raise
        if len(results) == self._output_count:
            return results  # type: ignore[no-any-return]
        by_index = dict(zip(variant.outputs.values(), results, strict=True))
        return [by_index.get(index) for index in range(self._output_count)]

    def _append_op(self, variant: Variant, given: list[Any], settings: list[str]) -> Any:
        if in_pir_mode():
            return _run_custom_op(variant.name, *given, settings)
        inputs = {name: x for name, x in zip(variant.inputs, given, strict=True) if x is not None}
        # Paddle 2.6's backward op fails unless all of its outputs are wanted.
        names = [name for name in inputs if variant.inputs[name] in self._differentiable]
        frozen = [name for name in names if inputs[name].stop_gradient]
        for name in frozen if frozen != names else ():
            inputs[name] = paddle.assign(inputs[name])
            inputs[name].stop_gradient = False
        helper = LayerHelper(variant.name)
        outputs = {n: helper.create_variable_for_type_inference("float32") for n in variant.outputs}
        attrs = {"attributes": settings}
        helper.append_op(type=variant.name, inputs=inputs, outputs=outputs, attrs=attrs)
        return list(outputs.values())

    def _format(self, attrs: tuple[Any, ...]) -> list[str]:
        return [
            f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
            for name, value in zip(self._attrs, attrs, strict=True)
        ]

    def _reject(self, inputs: Sequence[Any]) -> None:
        for name, value, accepted in zip(self._inputs, inputs, self._accepted, strict=True):
            if not isinstance(value, accepted):
                raise wrong_type(self._name, name, "a Paddle tensor", value)

    def _promote(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Under `auto_cast`, data inputs of mixed precision meet in float32."""
        leads = [index for index in self._leads if inputs[index] is not None]
        dtypes = {dtype_name(inputs[index]) for index in leads}
        mixed = len(dtypes) > 1 and dtypes <= {"float16", "bfloat16", "float32"}
        if not mixed or not autocasting():
            return None
        return [x.cast("float32") if index in leads else x for index, x in enumerate(inputs)]


def _meta(tensor: Any) -> tuple[list[int], str] | None:
    return None if tensor is None else (list(tensor.shape), dtype_name(tensor))


def _run_eagerly(name: str, inputs: list[Any], settings: list[str]) -> Any:
    try:
        return _run_custom_op(name, *inputs, settings)
    except ValueError as error:
        if ours := _OUR_ERROR.search(str(error)):
            raise _ERROR_TYPES[ours[1]](ours[2]) from None
        raise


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
