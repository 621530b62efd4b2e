"""Runs a YAML op eagerly on Paddle's own tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from .. import _core, _fallback
from .._spec import Spec
from . import gpu_check, registry
from .host import meta_of

run_custom_op = getattr(paddle._C_ops, "_run_custom_op", None) or core.eager._run_custom_op
_OUR_ERROR = re.compile(r"\[SeqFuse (\w+)\] (.*)")
_ERROR_TYPES = {kind.__name__: kind for kind in (ValueError, TypeError, RuntimeError)}

ROCM = paddle.is_compiled_with_rocm()


class _Form(NamedTuple):
    """The custom op for some calls. hosts/paddle/eager.h reads it."""

    name: str
    absent: int  # a bit for each input
    attrs: tuple[Any, ...] | None  # those of a tailored alias


def absent_among(inputs: Sequence[Any]) -> int:
    return sum(1 << index for index, x in enumerate(inputs) if x is None)


class EagerOp:
    def __init__(self, spec: Spec, custom_op: Callable[[int], str], may_lack: list[int]) -> None:
        """`custom_op` gives the registered name for a call that lacks some inputs.

        `may_lack` has the indices of the optional outputs.
        """
        self._spec, self._custom_op, self._core = spec, custom_op, _core.find_op(spec.name)
        self._may_lack = may_lack
        targets, inputs = spec.differentiable, range(len(spec.inputs))
        # A bit for each input that gets no gradient.
        self._constant = sum(1 << index for index in inputs if targets and index not in targets)
        self._forms: list[_Form] = []
        # Takes the inputs and the attributes, unchecked. It returns the outputs, or else None.
        self.shortcut: Callable[..., Sequence[Any] | None] = (
            _decline if ROCM else self._function(tuple(range(len(spec.outputs))), None)
        )

    def ahead_of(self, binding: Callable[..., Any]) -> Callable[..., Any]:
        """The same function, but quicker when all arguments are given by position."""

        def otherwise(values: tuple[Any, ...], keywords: tuple[str, ...] = ()) -> Any:
            count = len(values) - len(keywords)
            return binding(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

        spec = self._spec
        results = tuple(i for i, name in enumerate(spec.outputs) if name not in spec.intermediate)
        if ROCM:
            return binding
        return self._function(results if len(results) > 1 else results[0], otherwise)

    def _function(
        self, results: int | tuple[int, ...], otherwise: Callable[..., Any] | None
    ) -> Callable[..., Any]:
        """That of hosts/paddle/eager.h. It returns these outputs, or else calls `otherwise`."""
        op = _core.all_ops().index(self._core), self._constant, self._forms
        function: Callable[..., Any] = registry.eager_function(
            (*op, run_custom_op, _fallback, gpu_check, results, otherwise)
        )
        return function

    def run(self, inputs: tuple[Any, ...], attrs: tuple[Any, ...]) -> Sequence[Any]:
        """A call that the shortcut declined, and whose arguments have the right types."""
        spec, absent = self._spec, absent_among(inputs)
        for index in spec.overwritten.values():
            if not inputs[index].is_contiguous():  # Paddle would update a copy
                problem = "is updated in place, so it must be contiguous"
                raise ValueError(f"{spec.public_name}: {spec.inputs[index]} {problem}")
        # Paddle would wait for a constant's gradient, and drop those of its other uses.
        constant = self._constant & ~absent
        given = [
            x.detach() if constant >> index & 1 and not x.stop_gradient else x
            for index, x in enumerate(inputs)
        ]
        form = self._form(inputs, absent, attrs)
        if form.attrs is None:
            arguments = [form.name, *given, spec.settings(attrs)]
        else:
            arguments = [form.name, *[x for x in given if x is not None]]
        try:
            outputs: list[Any] = run_custom_op(*arguments)
        except ValueError as error:
            if ours := _OUR_ERROR.search(str(error)):
                raise _ERROR_TYPES[ours[1]](ours[2]) from None
            raise
        for index in self._may_lack:  # Paddle returns an absent output as a tensor with no axes
            if outputs[index] is not None and not outputs[index].shape:
                outputs[index] = None
        return outputs

    def _form(self, inputs: Sequence[Any], absent: int, attrs: tuple[Any, ...]) -> _Form:
        for form in self._forms:
            if form.absent == absent and form.attrs in (None, attrs):
                return form
        self._core.infer_meta([meta_of(x) for x in inputs], attrs)  # so a bad call takes no alias
        op = self._custom_op(absent)
        if name := registry.tailored_alias(op, absent, self._spec.settings(attrs)):
            form = _Form(name, absent, attrs)
        else:
            form = _Form(registry.general_alias(op), absent, None)
        self._forms.append(form)
        return form


def _decline(*_arguments: Any) -> None:
    return None
