"""An op's gradient in PyTorch: what a call saves, and its backward pass.

A backward op may read an output that the program has since changed in place. An eager call only
watches for that, and then computes the output again. A compiled graph cannot, so it saves a copy.
Where the op does not save its inputs, such a change is PyTorch's usual error.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._C._functorch import is_legacy_batchedtensor

from .._runtime.spec import Gradient, Spec
from ._kernel import Tensors

if TYPE_CHECKING:
    from ._op import Op

# A copy that stays one. The compiler would drop `clone`, and save the original.
_HELPERS = torch.library.Library("seqfuse_autograd", "DEF")
_HELPERS.define("copy(Tensor x) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_HELPERS.impl("copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("seqfuse_autograd::copy", torch.empty_like, lib=_HELPERS)


def changeable_results(spec: Spec) -> list[int]:
    """The outputs that both the program and the backward op get, if it can compute them again."""
    sources = spec.gradient.sources if spec.gradient else ()
    if sum(source.kind == "input" for source in sources) < len(spec.inputs):
        return []
    outputs = [source.position for source in sources if source.kind == "output"]
    return [index for index in outputs if spec.outputs[index] not in spec.intermediate]


class EagerNode(torch.autograd.Function):
    """For a call that skips the dispatcher. Its last argument is the op and the attributes."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensors:
        """Autograd gets an alias of a saved output, with a version counter of its own.

        `ctx` gets an alias with the output's counter, and no memory.
        """
        *inputs, (op, attrs) = arguments
        outputs: Tensors = op.run(inputs, attrs)
        aliases, ctx.op, ctx.watched = list(outputs), op, []
        for index in op.saved_results:
            if (output := outputs[index]) is not None:
                aliases[index], counter = output.data, output.detach()
                counter.data = output.new_empty(0)
                ctx.watched.append((counter, counter._version))
        _save(op, ctx, inputs, attrs, aliases)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        return (*backward(ctx.op, ctx, grads), None)


def save_copies(op: Op, ctx: Any, inputs: Tensors, attrs: Sequence[Any], outputs: Tensors) -> None:
    """For a call through the dispatcher."""
    copies = [
        torch.ops.seqfuse_autograd.copy(y) if y is not None and index in op.saved_results else y
        for index, y in enumerate(outputs)
    ]
    _save(op, ctx, inputs, attrs, copies)


def _save(op: Op, ctx: Any, inputs: Tensors, attrs: Sequence[Any], outputs: Tensors) -> None:
    gradient = op.spec.gradient
    ctx.set_materialize_grads(False)
    ctx.attrs = attrs
    ctx.differentiable = gradient and gradient.exists_for(inputs)
    if gradient and ctx.differentiable:
        kept = [
            y.new_empty(()).expand(y.shape)
            if y is not None and index in gradient.no_need_buffer
            else y
            for index, y in enumerate(outputs)
        ]
        ctx.save_for_backward(*gradient.saved(inputs, kept))


def backward(op: Op, ctx: Any, grads: Tensors) -> Tensors:
    gradient = op.spec.gradient
    results: list[torch.Tensor | None] = [None] * len(op.spec.inputs)
    if all(grad is None for grad in grads):
        return results
    if not gradient or not ctx.differentiable:
        raise op.spec.no_gradient()
    saved = ctx.saved_tensors
    if getattr(ctx, "twice_differentiable", False) and (cause := _fallback_cause(grads)):
        inputs = _inputs_among(op, gradient, saved)
        return _backward_in_fallback(op, inputs, ctx.attrs, grads, cause)
    if any(counter._version != version for counter, version in getattr(ctx, "watched", ())):
        inputs = _inputs_among(op, gradient, saved)
        saved = gradient.saved(inputs, op.run(inputs, ctx.attrs))
    outputs = op.by_name[gradient.op].call(gradient.completed(saved, grads), ctx.attrs)
    for target, grad in zip(gradient.targets, outputs, strict=True):
        if target is not None and ctx.needs_input_grad[target]:
            results[target] = grad
    return results


def _inputs_among(op: Op, gradient: Gradient, saved: Tensors) -> Tensors:
    pairs = zip(gradient.sources, saved, strict=True)
    given = {source.position: x for source, x in pairs if source.kind == "input"}
    return [given.get(index) for index in range(len(op.spec.inputs))]


def _fallback_cause(grads: Tensors) -> str:
    """Why the backward kernel cannot serve this pass, if that is so."""
    if torch.is_grad_enabled():
        return "the backward pass has create_graph=True"
    if any(grad is not None and is_legacy_batchedtensor(grad) for grad in grads):
        return "the backward pass has batched gradients"
    return ""


def _backward_in_fallback(
    op: Op, saved: Tensors, attrs: Sequence[Any], grads: Tensors, cause: str
) -> Tensors:
    with torch.enable_grad():
        inputs = [None if x is None else x.view_as(x) for x in saved]  # two may be one tensor
        outputs = op.fall_back(inputs, attrs, cause)
    used: list[Any] = [pair for pair in zip(outputs, grads, strict=True) if pair[1] is not None]
    wanted = {i: x for i, x in enumerate(inputs) if x is not None and x.requires_grad}
    ends, seeds = zip(*used, strict=True)
    found = torch.autograd.grad(
        ends, list(wanted.values()), seeds, create_graph=torch.is_grad_enabled(), allow_unused=True
    )
    by_index = dict(zip(wanted, found, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]
