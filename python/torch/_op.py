"""A YAML op in PyTorch. It sends a call to the kernel, the dispatcher or the fallback."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad

from .. import _core, _fallback
from .._runtime import mesh
from .._runtime.attributes import needs_no_grad, wrong_type
from .._runtime.spec import Meta
from .._runtime.specs import SPECS
from . import _host, _kernel
from ._arrays import TorchArrays
from ._autograd import EagerNode, changeable_results
from ._kernel import DTYPES, Tensors
from ._registration import Registration

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_KERNEL_DEVICES = ("cpu", "meta") if torch.version.hip else ("cpu", "meta", "cuda")
_MIXABLE = (torch.float16, torch.bfloat16, torch.float32)


class Op:
    by_name: ClassVar[dict[str, Op]] = {}

    def __init__(self, name: str, schema: str) -> None:
        self.spec = spec = SPECS[name]
        self.by_name[name] = self
        self.is_forward = "_grad" not in name
        self.saved_results = changeable_results(spec)
        self._required = [i for i, each in enumerate(spec.inputs) if each not in spec.optional]
        self._core = _core.find_op(name)
        self._registered = Registration(self, schema)

    def call(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        """Plain eager calls skip the dispatcher, which costs more than a small kernel."""
        spec, plain, needs_grad = self.spec, not torch.compiler.is_compiling(), False
        for x in inputs:
            if x is not None:  # the memory of a plain tensor simply holds its values
                plain = plain and type(x) in _PLAIN_TYPES and not x.is_meta and not x.is_neg()
                needs_grad = needs_grad or getattr(x, "requires_grad", False)
        for index in self._required:
            plain = plain and inputs[index] is not None
        if not plain:
            spec.check_inputs(inputs, _host.is_tensor, "a PyTorch tensor")
        if len(spec.data_inputs) > 1 and torch._C._is_any_autocast_enabled():
            inputs = self._promote(inputs)
        needs_grad = needs_grad and torch.is_grad_enabled()
        if needs_grad and spec.serves:
            raise needs_no_grad(spec.public_name, bool(spec.overwritten))
        if not plain and any(hasattr(tensor, "device_mesh") for tensor in inputs):
            from ._dtensor import ENGINE

            return mesh.run(ENGINE, spec, self.call, inputs, attrs, self._metas(inputs, attrs))
        device, direct = self._primary(inputs).device, plain and not _is_intercepted()
        if self.is_forward:
            cause = self._fallback_cause(inputs, needs_grad, direct)
            if cause or _fallback.forced or device.type not in _KERNEL_DEVICES:
                return self.fall_back(inputs, attrs, cause)
        elif forward_ad._current_level >= 0 and any(map(_has_tangent, inputs)):
            raise spec.no_tangent()
        if not direct:
            return self._registered.call(inputs, attrs)
        if needs_grad:
            return EagerNode.apply(*inputs, (self, attrs))  # type: ignore[no-any-return,no-untyped-call,unused-ignore]
        return self.run(inputs, attrs)

    def _fallback_cause(self, inputs: Tensors, needs_grad: bool, direct: bool) -> str:
        """Why only PyTorch's own ops can serve this call, if that is so."""
        if _host.is_transformed():
            return "the kernels support neither `torch.func` nor forward-mode differentiation"
        if not direct and _host.is_exporting_to_onnx():
            return "ONNX has no such op"
        for index in self.spec.learnable if needs_grad else ():
            if (tensor := inputs[index]) is not None and tensor.requires_grad:
                return f"{self.spec.inputs[index]} needs a gradient"
        return ""

    def run(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        attrs = self.spec.with_precision(attrs, _host.read_switch)
        outputs = _kernel.run(self._core, inputs, attrs, self._primary(inputs))
        for index, source in self.spec.overwritten.items():
            if (tensor := inputs[source]) is not None:
                torch.autograd.graph.increment_version(tensor)
            outputs = (*outputs[:index], tensor, *outputs[index + 1 :])
        return outputs

    def fall_back(self, inputs: Tensors, attrs: Sequence[Any], cause: str) -> Tensors:
        device = self._checked_device(inputs)
        metas = self._metas(inputs, attrs)
        _warn_once(self.spec.public_name, device.type, cause)
        autocasts = torch.amp.is_autocast_available(device.type)
        with torch.autocast(device.type, enabled=False) if autocasts else contextlib.nullcontext():
            outputs = _fallback.run(TorchArrays(), self.spec, inputs, attrs, metas)
        for index, source in self.spec.overwritten.items():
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
        outputs = self._registered.call(blanks, attrs)
        return [None if y is None else (tuple(y.shape), _kernel.dtype_name(y)) for y in outputs]

    def infer(self, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
        device = self._checked_device(inputs)
        return [
            None if meta is None else torch.empty(meta[0], dtype=DTYPES[meta[1]], device=device)
            for meta in _kernel.metas(self._core, inputs, self._for_infer_meta(attrs))
        ]

    def _for_infer_meta(self, attrs: Sequence[Any]) -> list[Any]:
        spec = self.spec
        pairs = zip(spec.attrs, spec.with_precision(attrs, _host.read_switch), strict=True)
        return [None if name in spec.dynamic else attr for name, attr in pairs]

    def _checked_device(self, inputs: Tensors) -> torch.device:
        """For the calls that reach no kernel. PyTorch sends one here if any input is on "meta"."""
        spec, device = self.spec, self._primary(inputs).device
        for name, x in zip(spec.inputs, inputs, strict=True):
            if x is None or x.device == device or (x.is_cpu and name in spec.skip_transform):
                continue
            primary = next(
                spec.inputs[index] for index in spec.data_inputs if inputs[index] is not None
            )
            problem = f"must be on {device} like {primary}, but is on {x.device}"
            raise ValueError(f"{spec.public_name}: {name} {problem}")
        return device

    def _primary(self, inputs: Tensors) -> torch.Tensor:
        """The input whose device the op runs on."""
        for index in self.spec.data_inputs:
            if (tensor := inputs[index]) is not None:
                return tensor
        name = self.spec.inputs[self.spec.data_inputs[0]]
        raise wrong_type(self.spec.public_name, name, "a PyTorch tensor", None)

    def _promote(self, inputs: Tensors) -> Tensors:
        """Under autocast, data inputs of mixed precision meet in float32."""
        dtypes = {x.dtype for index in self.spec.data_inputs if (x := inputs[index]) is not None}
        if len(dtypes) < 2 or not torch.is_autocast_enabled(self._primary(inputs).device.type):
            return inputs
        return [
            x.float()
            if x is not None and index in self.spec.data_inputs and x.dtype in _MIXABLE
            else x
            for index, x in enumerate(inputs)
        ]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_once(op: str, device: str, cause: str) -> bool:
    """`torch.compile` calls it while tracing."""
    _fallback.warn_once(op, device, cause)
    return True


def _has_tangent(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def _is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer has to see the call."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )
