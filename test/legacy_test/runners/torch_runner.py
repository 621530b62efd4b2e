"""Runs ops through PyTorch."""

import ml_dtypes
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from seqfuse import _core
from seqfuse.torch import functional

from .base import BaseRunner, storage_of


def missing_gpu():
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    return None if _core.describe_build() else "SeqFuse was built without nvcc"


class RecordCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "seqfuse":
            self.calls.append((op, arguments))
        return op(*arguments, **(keywords or {}))


class Runner(BaseRunner):
    host = "torch"
    F = functional

    @property
    def place(self):
        return "cuda" if self.device == "gpu" else "cpu"

    def tf32(self, allowed):
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed)

    def tensor(self, array, requires_grad=False):
        memory, *view = storage_of(array)
        if memory.dtype == ml_dtypes.bfloat16:
            flat = torch.tensor(memory.view(np.int16)).view(torch.bfloat16)
        else:
            flat = torch.tensor(memory)
        return flat.to(self.place).as_strided(*view).detach().requires_grad_(requires_grad)

    def array(self, tensor):
        assert tensor.device.type == self.place
        tensor = tensor.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()

    def gradients(self, outputs, sources, output_grads, **options):
        if self.mode == "fallback":  # where an output may not depend on any source
            pairs = [(y, g) for y, g in zip(outputs, output_grads, strict=True) if y.requires_grad]
            if not pairs:
                return [None] * len(sources)
            outputs, output_grads = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, sources, output_grads, allow_unused=True, **options)

    def run_autocast(self, function, *rest):
        return self.run_eager(torch.autocast(self.place, torch.bfloat16)(function), *rest)

    def run_compile(self, function, *rest):
        torch.compiler.reset()
        return self.run_eager(torch.compile(function, fullgraph=True), *rest)

    def run_opcheck(self, function, inputs, wrt, output_grads):
        tensors = self.tensors(inputs, wrt)
        with RecordCalls() as recorded:
            function(**tensors)
        assert recorded.calls
        for op, arguments in recorded.calls:
            torch.library.opcheck(op, arguments)
        return self.run_eager(function, inputs, wrt, output_grads)

    def run_side_stream(self, function, *rest):
        def late(**tensors):
            """The inputs are written after a delay, so a kernel on another stream reads junk."""
            torch.cuda._sleep(2_000_000)
            return function(
                **{n: x if n in self.updated else x.clone() for n, x in tensors.items()}
            )

        with torch.cuda.stream(torch.cuda.Stream()):
            return self.run_eager(late, *rest)

    def run_cuda_graph(self, function, inputs, wrt, output_grads):
        """Captures a call on zeros, and replays it twice on the real values."""
        real = self.tensors(inputs, ())
        tensors = {
            name: torch.zeros_like(x).requires_grad_(name in wrt) for name, x in real.items()
        }
        used = [index for index, grad in enumerate(output_grads) if grad is not None]
        seeds = [self.tensor(output_grads[index]) for index in used]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = function(**tensors)
            sources = [tensors[name] for name in wrt]
            grads = self.gradients([outputs[i] for i in used], sources, seeds) if wrt else []
        for _ in range(2):
            for name, tensor in tensors.items():
                tensor.detach().copy_(real[name])
            graph.replay()
        return self.arrays(outputs), dict(zip(wrt, self.arrays(grads), strict=True))
