"""A YAML op in PyTorch: its torch.library registration, its autograd, and the eager shortcut."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad

from .. import _core, _fallback
from .._runtime import mesh
from .._runtime.attributes import needs_no_grad, wrong_type
from .._runtime.spec import Gradient, Meta
from .._runtime.specs import SPECS
from . import _host, _kernel
from ._arrays import TorchArrays
from ._kernel import Tensors

_LIBRARY = torch.library.Library("seqfuse", "DEF")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_KERNEL_DEVICES = ("cpu", "meta") if torch.version.hip else ("cpu", "meta", "cuda")
_MIXABLE = (torch.float16, torch.bfloat16, torch.float32)

# A copy that stays one. The compiler would drop `clone`, and save the original.
_HELPERS = torch.library.Library("seqfuse_autograd", "DEF")
_HELPERS.define("copy(Tensor x) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_HELPERS.impl("copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("seqfuse_autograd::copy", torch.empty_like, lib=_HELPERS)


class Op:
    by_name: ClassVar[dict[str, Op]] = {}

    def __init__(self, name: str, schema: str) -> None:
        """The registered op leaves out the outputs that are made in place, which are its inputs."""
        self._spec = spec = SPECS[name]
        self._core = _core.find_op(name)
        self.by_name[name] = self
        self._visible_sources = [
            position
            for kind, position, _ in (spec.gradient.sources if spec.gradient else ())
            if kind == "output" and spec.outputs[position] not in spec.intermediate
        ]

        count, overwritten = len(spec.inputs), spec.overwritten
        _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        self._overload = getattr(torch.ops.seqfuse, name).default
        self._single = len(self._overload._schema.returns) == 1

        def returned(outputs: Tensors) -> Any:
            fresh = tuple(y for index, y in enumerate(outputs) if index not in overwritten)
            return fresh[0] if self._single else fresh

        def kernel(*arguments: Any) -> Any:
            if forward_ad._current_level >= 0 and "_grad" not in name:  # `call` does not come here
                raise spec.no_tangent()
            return returned(self.run(arguments[:count], arguments[count:]))

        def fake(*arguments: Any) -> Any:
            return returned(self._infer(arguments[:count], arguments[count:]))

        def save(ctx: Any, inputs: Any, output: Any) -> None:
            outputs = [output] if self._single else list(output)
            for index in self._visible_sources:  # a program may change these in place
                outputs[index] = (
                    None
                    if outputs[index] is None
                    else torch.ops.seqfuse_autograd.copy(outputs[index])
                )
            self.save(ctx, inputs[:count], inputs[count:], outputs)

        def backward(ctx: Any, *grads: Any) -> Any:
            return (*self.backward(ctx, grads), *[None] * len(spec.attrs))

        def traced(*arguments: Any) -> list[torch.Tensor]:
            inputs, attrs = arguments[:count], arguments[count:]
            attrs = attrs if _host.expects_backward(inputs) else spec.without_saving(attrs)
            return [torch.empty(()) if y is None else y for y in self.call(inputs, attrs)]

        # `torch.jit.trace` takes no optional outputs. In this form an absent one has no axes.
        if "_grad" not in name:
            _LIBRARY.define(f"traced_{name}{schema.partition(' -> ')[0]} -> Tensor[]")
            _LIBRARY.impl(f"traced_{name}", traced, "CompositeImplicitAutograd")
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, fake, lib=_LIBRARY)
        if not overwritten:
            torch.library.register_autograd(
                self._overload, backward, setup_context=save, lib=_LIBRARY
            )

    def call(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        """Plain eager calls skip the dispatcher, which costs more than a small kernel."""
        spec, plain, needs_grad = self._spec, not torch.compiler.is_compiling(), False
        for name, tensor in zip(spec.inputs, inputs, strict=True):
            if isinstance(tensor, torch.Tensor):
                needs_grad = needs_grad or tensor.requires_grad
                plain = plain and _is_plain(tensor)
            elif tensor is not None or name not in spec.optional:
                raise wrong_type(spec.public_name, name, "a PyTorch tensor", tensor)
        if torch._C._is_any_autocast_enabled():
            inputs = self._promote(inputs)
        needs_grad = needs_grad and torch.is_grad_enabled()
        if needs_grad and spec.overwritten:
            raise needs_no_grad(spec.public_name)
        if not plain and any(hasattr(tensor, "device_mesh") for tensor in inputs):
            from ._dtensor import ENGINE

            return mesh.run(ENGINE, spec, self.call, inputs, attrs, self._metas(inputs, attrs))
        device, direct = self._device(inputs), plain and not _is_intercepted()
        if "_grad" not in spec.name:
            cause = self._beyond_the_kernels(inputs, needs_grad, direct)
            if cause or _fallback.forced or device.type not in _KERNEL_DEVICES:
                return self._fall_back(inputs, attrs, device, cause)
        elif forward_ad._current_level >= 0 and any(map(_has_tangent, inputs)):
            raise spec.no_tangent()
        if not direct:
            return (
                self._trace(inputs, attrs) if _host.is_tracing() else self._dispatch(inputs, attrs)
            )
        if needs_grad:
            return _Function.apply(*inputs, (self, attrs))  # type: ignore[no-any-return,no-untyped-call]
        return self.run(inputs, attrs, device)

    def _beyond_the_kernels(self, inputs: Tensors, needs_grad: bool, direct: bool) -> str:
        """Why only PyTorch's own ops can serve this call, if that is so."""
        if _host.is_transformed():
            return "the kernels support neither `torch.func` nor forward-mode differentiation"
        if not direct and _host.is_exporting_to_onnx():
            return "ONNX has no such op"
        for index in self._spec.learnable if needs_grad else ():
            if (tensor := inputs[index]) is not None and tensor.requires_grad:
                return f"{self._spec.inputs[index]} needs a gradient"
        return ""

    def run(
        self, inputs: Tensors, attrs: Sequence[Any], device: torch.device | None = None
    ) -> Tensors:
        attrs = self._spec.with_precision(attrs, _host.read_switch)
        outputs = _kernel.run(self._core, inputs, attrs, device or self._device(inputs))
        for index, source in self._spec.overwritten.items():
            if (tensor := inputs[source]) is not None:
                torch.autograd.graph.increment_version(tensor)
            outputs = (*outputs[:index], tensor, *outputs[index + 1 :])
        return outputs

    def save(self, ctx: Any, inputs: Tensors, attrs: Sequence[Any], outputs: Tensors) -> None:
        gradient = self._spec.gradient
        ctx.set_materialize_grads(False)
        ctx.attrs = attrs
        ctx.differentiable = gradient and gradient.exists_for(inputs)
        if gradient and ctx.differentiable:
            ctx.save_for_backward(*gradient.saved(inputs, outputs))

    def watched(self, ctx: Any, outputs: Tensors) -> Tensors:
        """The outputs to save. A program may change one in place, and backward then makes it again.

        So autograd gets an alias with a version counter of its own, and `ctx` gets one with the
        output's counter and no memory.
        """
        aliases, ctx.watched = list(outputs), []
        for index in self._visible_sources:
            if (output := outputs[index]) is not None:
                aliases[index], counter = output.data, output.detach()
                counter.data = output.new_empty(0)
                ctx.watched.append((counter, counter._version))
        return aliases

    def _saved(self, ctx: Any, gradient: Gradient) -> Tensors:
        saved: Tensors = ctx.saved_tensors
        if all(counter._version == version for counter, version in getattr(ctx, "watched", ())):
            return saved
        inputs = self._inputs_among(gradient, saved)
        return gradient.saved(inputs, self.run(inputs, ctx.attrs))

    def _inputs_among(self, gradient: Gradient, saved: Tensors) -> Tensors:
        pairs = zip(gradient.sources, saved, strict=True)
        given = {source.position: x for source, x in pairs if source.kind == "input"}
        return [given.get(index) for index in range(len(self._spec.inputs))]

    def _backward_with_graph(self, ctx: Any, gradient: Gradient, grads: Tensors) -> Tensors:
        """Differentiates the fallback, whose gradients have gradients."""
        saved = self._inputs_among(gradient, ctx.saved_tensors)
        inputs = [None if x is None else x.view_as(x) for x in saved]  # two may be one tensor
        cause = "the backward pass has create_graph=True"
        outputs = self._fall_back(inputs, ctx.attrs, self._device(inputs), cause)
        used: list[Any] = [pair for pair in zip(outputs, grads, strict=True) if pair[1] is not None]
        wanted = {i: x for i, x in enumerate(inputs) if x is not None and x.requires_grad}
        ends, seeds = zip(*used, strict=True)
        found = torch.autograd.grad(
            ends, list(wanted.values()), seeds, create_graph=True, allow_unused=True
        )
        by_index = dict(zip(wanted, found, strict=True))
        return [by_index.get(index) for index in range(len(inputs))]

    def backward(self, ctx: Any, grads: Tensors) -> Tensors:
        gradient = self._spec.gradient
        results: list[torch.Tensor | None] = [None] * len(self._spec.inputs)
        if all(grad is None for grad in grads):
            return results
        if not gradient or not ctx.differentiable:
            raise self._spec.no_gradient()
        if torch.is_grad_enabled() and getattr(ctx, "twice_differentiable", False):
            return self._backward_with_graph(ctx, gradient, grads)
        outputs = self.by_name[gradient.op].call(
            gradient.completed(self._saved(ctx, gradient), grads), ctx.attrs
        )
        for target, grad in zip(gradient.targets, outputs, strict=True):
            if target is not None and ctx.needs_input_grad[target]:
                results[target] = grad
        return results

    def _dispatch(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        returned = self._overload(*inputs, *attrs)
        outputs = [returned] if self._single else list(returned)
        for index, source in self._spec.overwritten.items():
            outputs.insert(index, inputs[source])
        return outputs

    def _trace(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        outputs = getattr(torch.ops.seqfuse, f"traced_{self._spec.name}")(*inputs, *attrs)
        return [y if y.dim() else None for y in outputs]

    def _fall_back(
        self, inputs: Tensors, attrs: Sequence[Any], device: torch.device, cause: str
    ) -> Tensors:
        self._check_devices(inputs)
        metas = self._metas(inputs, attrs)
        _warn_once(self._spec.public_name, device.type, cause)
        autocasts = torch.amp.is_autocast_available(device.type)
        with torch.autocast(device.type, enabled=False) if autocasts else contextlib.nullcontext():
            outputs = _fallback.run(TorchArrays(), self._spec, inputs, attrs, metas)
        for index, source in self._spec.overwritten.items():
            if (pool := inputs[source]) is not None:
                outputs[index] = pool.copy_(outputs[index])
        return outputs

    def _metas(self, inputs: Tensors, attrs: Sequence[Any]) -> list[Meta | None]:
        """InferMeta. `torch.compile` can trace it only as a call of the op."""
        if not torch.compiler.is_dynamo_compiling():
            return _kernel.metas(self._core, inputs, self._for_infer_meta(attrs))
        blanks = [
            None if x is None else torch.empty(x.shape, dtype=x.dtype, device="meta")
            for x in inputs
        ]
        outputs = self._dispatch(blanks, attrs)
        return [None if y is None else (tuple(y.shape), _kernel.dtype_name(y)) for y in outputs]

    def _infer(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        self._check_devices(inputs)
        return _kernel.infer(self._core, inputs, self._for_infer_meta(attrs), self._device(inputs))

    def _for_infer_meta(self, attrs: Sequence[Any]) -> list[Any]:
        spec = self._spec
        pairs = zip(spec.attrs, spec.with_precision(attrs, _host.read_switch), strict=True)
        return [None if name in spec.dynamic else attr for name, attr in pairs]

    def _check_devices(self, inputs: Tensors) -> None:
        """For the calls that reach no kernel. PyTorch sends one here if any input is on "meta"."""
        spec, device = self._spec, self._device(inputs)
        for name, x in zip(spec.inputs, inputs, strict=True):
            if x is None or x.device == device or (x.is_cpu and name in spec.skip_transform):
                continue
            leader = next(spec.inputs[index] for index in spec.leads if inputs[index] is not None)
            problem = f"must be on {device} like {leader}, but is on {x.device}"
            raise ValueError(f"{spec.public_name}: {name} {problem}")

    def _device(self, inputs: Tensors) -> torch.device:
        for index in self._spec.leads:
            if (tensor := inputs[index]) is not None:
                return tensor.device
        name = self._spec.inputs[self._spec.leads[0]]
        raise wrong_type(self._spec.public_name, name, "a PyTorch tensor", None)

    def _promote(self, inputs: Tensors) -> Tensors:
        """Under autocast, data inputs of mixed precision meet in float32."""
        dtypes = {x.dtype for index in self._spec.leads if (x := inputs[index]) is not None}
        if len(dtypes) < 2 or not torch.is_autocast_enabled(self._device(inputs).type):
            return inputs
        return [
            x.float() if x is not None and index in self._spec.leads and x.dtype in _MIXABLE else x
            for index, x in enumerate(inputs)
        ]


class _Function(torch.autograd.Function):
    """The eager shortcut's autograd node. Its last argument is the op and the attributes."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensors:
        *inputs, (op, attrs) = arguments
        outputs: Tensors = op.run(inputs, attrs)
        op.save(ctx, inputs, attrs, op.watched(ctx, outputs))
        ctx.op = op
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        return (*ctx.op.backward(ctx, grads), None)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_once(op: str, device: str, cause: str) -> bool:
    """`torch.compile` calls it while tracing."""
    _fallback.warn_once(op, device, cause)
    return True


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory simply holds its values."""
    return type(tensor) in _PLAIN_TYPES and not tensor.is_meta and not tensor.is_neg()


def _has_tangent(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def _is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer has to see the call."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )
