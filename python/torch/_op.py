"""A YAML op in PyTorch: its torch.library registration, its autograd, and the eager shortcut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from .. import _core
from .._attributes import needs_no_grad, wrong_type
from . import _kernel
from ._kernel import Tensors

_LIBRARY = torch.library.Library("seqfuse", "DEF")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_MIXABLE = (torch.float16, torch.bfloat16, torch.float32)


class Source(NamedTuple):
    """Where a backward op's input comes from. codegen/spec.py describes this and Gradient."""

    kind: str
    position: int
    only_with: tuple[int, ...]


class Gradient(NamedTuple):
    op: str
    sources: tuple[Source, ...]
    targets: tuple[int | None, ...]
    unless: tuple[int, ...]


class Op:
    _by_name: ClassVar[dict[str, Op]] = {}

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        inputs: tuple[str, ...],
        optional: tuple[str, ...],
        leads: tuple[int, ...],
        dynamic: Sequence[bool],
        overwritten: dict[int, int],
        gradient: Gradient | None = None,
    ) -> None:
        """The registered op leaves out the outputs in `overwritten`, which are its inputs."""
        self._core = _core.find_op(name)
        self._name = self._core.public_name
        self._overwritten = overwritten
        self._inputs = inputs
        self._optional = optional
        self._leads = leads
        self._dynamic = dynamic
        self._gradient = gradient
        self._by_name[name] = self

        count = len(inputs)
        _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        self._overload = getattr(torch.ops.seqfuse, name).default
        self._single = len(self._overload._schema.returns) == 1

        def returned(outputs: Tensors) -> Any:
            fresh = tuple(y for index, y in enumerate(outputs) if index not in overwritten)
            return fresh[0] if self._single else fresh

        def kernel(*arguments: Any) -> Any:
            return returned(self.run(arguments[:count], arguments[count:]))

        def fake(*arguments: Any) -> Any:
            return returned(self._infer(arguments[:count], arguments[count:]))

        def save(ctx: Any, inputs: Any, output: Any) -> None:
            self.save(ctx, inputs[:count], inputs[count:], (output,) if self._single else output)

        def backward(ctx: Any, *grads: Any) -> Any:
            return (*self.backward(ctx, grads), *[None] * len(dynamic))

        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, fake, lib=_LIBRARY)
        if not overwritten:
            torch.library.register_autograd(
                self._overload, backward, setup_context=save, lib=_LIBRARY
            )

    def call(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        """Plain eager calls skip the dispatcher, which costs more than a small kernel."""
        plain, needs_grad = not torch.compiler.is_compiling(), False
        for name, tensor in zip(self._inputs, inputs, strict=True):
            if isinstance(tensor, torch.Tensor):
                needs_grad = needs_grad or tensor.requires_grad
                plain = plain and _is_plain(tensor)
            elif tensor is not None or name not in self._optional:
                raise wrong_type(self._name, name, "a PyTorch tensor", tensor)
        inputs = self._promote(inputs)
        needs_grad = needs_grad and torch.is_grad_enabled()
        if needs_grad and self._overwritten:
            raise needs_no_grad(self._name)
        if not plain or _is_intercepted():
            returned = self._overload(*inputs, *attrs)
            outputs = [returned] if self._single else list(returned)
            for index, source in self._overwritten.items():
                outputs.insert(index, inputs[source])
            return outputs
        if needs_grad:
            return _Function.apply(*inputs, (self, attrs))  # type: ignore[no-any-return,no-untyped-call]
        return self.run(inputs, attrs)

    def run(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        outputs = _kernel.run(self._core, inputs, attrs, self._device(inputs))
        for index, source in self._overwritten.items():
            if (tensor := inputs[source]) is not None:
                torch.autograd.graph.increment_version(tensor)
            outputs = (*outputs[:index], tensor, *outputs[index + 1 :])
        return outputs

    def save(self, ctx: Any, inputs: Tensors, attrs: Sequence[Any], outputs: Tensors) -> None:
        gradient = self._gradient
        ctx.set_materialize_grads(False)
        ctx.attrs = attrs
        ctx.differentiable = gradient and all(inputs[index] is None for index in gradient.unless)
        if not gradient or not ctx.differentiable:
            return
        pools = {"input": inputs, "output": outputs, "grad": (None,) * len(outputs)}
        ctx.save_for_backward(
            *[
                pools[kind][position]
                if not only_with or any(inputs[index] is not None for index in only_with)
                else None
                for kind, position, only_with in gradient.sources
            ]
        )

    def backward(self, ctx: Any, grads: Tensors) -> Tensors:
        results: list[torch.Tensor | None] = [None] * len(self._inputs)
        if all(grad is None for grad in grads):
            return results
        if not self._gradient or not ctx.differentiable:
            order = "second derivative" if self._name.endswith("_grad") else "gradient"
            raise RuntimeError(f"{self._name.removesuffix('_grad')}: this call has no {order}")
        inputs = [
            grads[source.position] if source.kind == "grad" else saved
            for source, saved in zip(self._gradient.sources, ctx.saved_tensors, strict=True)
        ]
        outputs = self._by_name[self._gradient.op].call(inputs, ctx.attrs)
        for target, grad in zip(self._gradient.targets, outputs, strict=True):
            if target is not None and ctx.needs_input_grad[target]:
                results[target] = grad
        return results

    def _infer(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        fixed = [None if free else attr for attr, free in zip(attrs, self._dynamic, strict=True)]
        return _kernel.infer(self._core, inputs, fixed, self._device(inputs))

    def _device(self, inputs: Tensors) -> torch.device:
        for index in self._leads:
            if (tensor := inputs[index]) is not None:
                return tensor.device
        raise wrong_type(self._name, self._inputs[self._leads[0]], "a PyTorch tensor", None)

    def _promote(self, inputs: Tensors) -> Tensors:
        """Under autocast, data inputs of mixed precision meet in float32."""
        dtypes = {x.dtype for index in self._leads if (x := inputs[index]) is not None}
        if len(dtypes) < 2 or not torch.is_autocast_enabled(self._device(inputs).type):
            return inputs
        return [
            x.float() if x is not None and index in self._leads and x.dtype in _MIXABLE else x
            for index, x in enumerate(inputs)
        ]


class _Function(torch.autograd.Function):
    """The eager shortcut's autograd node. Its last argument is the op and the attributes."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensors:
        *inputs, (op, attrs) = arguments
        outputs: Tensors = op.run(inputs, attrs)
        op.save(ctx, inputs, attrs, outputs)
        ctx.op = op
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        return (*ctx.op.backward(ctx, grads), None)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory simply holds its values."""
    return type(tensor) in _PLAIN_TYPES and not tensor.is_meta and not tensor.is_neg()


def _is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer has to see the call."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )
