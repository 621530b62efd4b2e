"""Registers an op as `torch.ops.seqfuse.<name>`, for the compiler, tracers and dispatch modes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from . import _autograd, _host
from ._kernel import Tensors

if TYPE_CHECKING:
    from ._op import Op

_LIBRARY = torch.library.Library("seqfuse", "DEF")


class Registration:
    def __init__(self, op: Op, schema: str) -> None:
        """The registered op leaves out the outputs that are made in place, which are its inputs.

        The compiler takes no optional outputs from such an op, so there an absent one has one axis.
        """
        self._spec = spec = op.spec
        name, count = spec.name, len(spec.inputs)
        signature, _, returns = schema.partition(" -> ")
        returns = returns.replace("?", "") if spec.overwritten else returns
        _LIBRARY.define(f"{name}{signature} -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        self._overload = getattr(torch.ops.seqfuse, name).default
        self._single = len(self._overload._schema.returns) == 1

        def returned(outputs: Tensors) -> Any:
            fresh = tuple(y for index, y in enumerate(outputs) if index not in spec.overwritten)
            if spec.overwritten:
                like: Any = outputs[0]
                fresh = tuple(like.new_empty(0) if y is None else y for y in fresh)
            return fresh[0] if self._single else fresh

        def kernel(*arguments: Any) -> Any:
            if forward_ad._current_level >= 0 and op.is_forward:  # `Op.call` does not come here
                raise spec.no_tangent()
            return returned(op.run(arguments[:count], arguments[count:]))

        def fake(*arguments: Any) -> Any:
            return returned(op.infer(arguments[:count], arguments[count:]))

        def save(ctx: Any, inputs: Any, output: Any) -> None:
            outputs = [output] if self._single else output
            _autograd.save_copies(op, ctx, inputs[:count], inputs[count:], outputs)

        def backward(ctx: Any, *grads: Any) -> Any:
            return (*_autograd.backward(op, ctx, grads), *[None] * len(spec.attrs))

        def traced(*arguments: Any) -> list[torch.Tensor]:
            inputs, attrs = arguments[:count], arguments[count:]
            attrs = attrs if _host.expects_backward(inputs) else spec.without_saving(attrs)
            return [torch.empty(()) if y is None else y for y in op.call(inputs, attrs)]

        # `torch.jit.trace` takes no optional outputs. In this form an absent one has no axes.
        if op.is_forward:
            _LIBRARY.define(f"traced_{name}{signature} -> Tensor[]")
            _LIBRARY.impl(f"traced_{name}", traced, "CompositeImplicitAutograd")
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, fake, lib=_LIBRARY)
        if not spec.overwritten:
            torch.library.register_autograd(
                self._overload, backward, setup_context=save, lib=_LIBRARY
            )

    def call(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        if _host.is_tracing():
            traced = getattr(torch.ops.seqfuse, f"traced_{self._spec.name}")(*inputs, *attrs)
            return [y if y.dim() else None for y in traced]
        returned = self._overload(*inputs, *attrs)
        outputs = [returned] if self._single else list(returned)
        if self._spec.overwritten:
            outputs = [None if y.dim() == 1 else y for y in outputs]
        for index, source in self._spec.overwritten.items():
            outputs.insert(index, inputs[source])
        return outputs
