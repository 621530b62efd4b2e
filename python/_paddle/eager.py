"""Runs a YAML op eagerly on Paddle's own tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.base import core

from .. import _core, _fallback
from .._runtime.spec import Spec
from . import gpu_check, registry

_OUR_ERROR = re.compile(r"\[SeqFuse (\w+)\] (.*)")
_ERROR_TYPES = {kind.__name__: kind for kind in (ValueError, TypeError, RuntimeError)}

ROCM = paddle.is_compiled_with_rocm()


def _paddle_2_runner() -> Callable[..., Any]:
    """Paddle 2 crashes if it saves None under `saved_tensors_hooks`, as `recompute` may use.

    So an absent input is a tensor with no axes and no memory.
    """
    kinds = core.VarDesc.VarType
    absent = core.eager.Tensor(kinds.FP32, [], "absent", kinds.LOD_TENSOR, False)
    return lambda *given: core.eager._run_custom_op(*[absent if x is None else x for x in given])


run_custom_op = getattr(paddle._C_ops, "_run_custom_op", None) or _paddle_2_runner()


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
        # A bit for each input that gets no gradient. Even under `no_grad`, Paddle would make a pool
        # need one if any other input does, and then refuse to update it again.
        detaches = targets or spec.serves
        self._constant = sum(1 << index for index in inputs if detaches and index not in targets)
        self._names: dict[int, str] = {}  # of the custom op, by the bits of the absent inputs
        # Takes the inputs and the attributes, unchecked. It returns the outputs, or else None.
        self.fast_path: Callable[..., Sequence[Any] | None] = (
            (lambda *_: None) if ROCM else self._function(tuple(range(len(spec.outputs))), None)
        )

    def with_fast_path(self, binding: Callable[..., Any]) -> Callable[..., Any]:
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
        op = _core.all_ops().index(self._core), self._constant, self._names
        function: Callable[..., Any] = registry.eager_function(
            (*op, run_custom_op, _fallback, gpu_check, results, otherwise)
        )
        return function

    def run(self, inputs: tuple[Any, ...], attrs: tuple[Any, ...]) -> Sequence[Any]:
        """A call that the fast path declined, and whose arguments have the right types."""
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
        if absent not in self._names:
            self._names[absent] = registry.eager_name(self._custom_op(absent))
        arguments = [self._names[absent], *given, spec.settings(attrs)]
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
