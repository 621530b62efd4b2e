"""Turns a function of tensors into the work of a forward, backward or training row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .row import Run

Function = Callable[..., Sequence[Tensor]]


def randn(*shape: int, wide: bool = False) -> Tensor:
    """In bfloat16. Wide values are exact in that type too, to which a peer may round them."""
    values = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    return values.float() if wide else values


def grad_outputs_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs' gradients, which are the same for every contender."""
    torch.manual_seed(1)
    return [torch.randn(y.shape, dtype=y.dtype, device=y.device) for y in outputs]


def run_of(function: Function, inputs: Sequence[Tensor], direction: str) -> Run:
    """`direction` is "forward", "backward", or "training" for both."""
    if direction == "forward":
        return lambda: function(*inputs)
    outputs = function(*(x.requires_grad_().clone() for x in inputs))
    grad_outputs = grad_outputs_for(outputs)
    if direction == "backward":
        return lambda: torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph=True)

    def train() -> Sequence[Tensor]:
        results = function(*inputs)
        return [*results, *torch.autograd.grad(results, inputs, grad_outputs)]

    return train


def exact_results(function: Function, inputs: Sequence[Tensor], like_y: Tensor) -> list[Tensor]:
    """The results of a training row with one output, from the CPU kernel in float64."""
    leaves = [x.cpu().double().requires_grad_() for x in inputs]
    (y,) = function(*leaves)
    grads = torch.autograd.grad(y, leaves, grad_outputs_for([like_y])[0].cpu().double())
    return [x.detach().to(like_y.device) for x in (y, *grads)]


def compiled(function: Function) -> Function:
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # so that the backward pass can run again
    return torch.compile(function, fullgraph=True, dynamic=False)


def replayed(run: Run) -> Run:
    """The same work from a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        results = run()

    def replay(keep_alive: Run = run) -> Sequence[Tensor]:  # the graph reads its tensors
        graph.replay()
        return results

    return replay
