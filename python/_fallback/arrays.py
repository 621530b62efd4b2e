"""The little that the fallback needs from a framework, beyond its tensors' operators and slices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

Tensor = Any  # the framework's
Tensors = tuple[Tensor, ...]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


class Arrays:
    """A host fills in what is abstract, and overrides what its framework names differently."""

    # It has these as NumPy does, with positional arguments: broadcast_to, cos, cumsum, exp, expm1,
    # floor, log1p, matmul, reshape, sin, sqrt, stack, sum, tanh, where and zeros_like.
    ops: Any

    def dtype(self, x: Tensor, /) -> str:
        raise NotImplementedError

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        raise NotImplementedError

    def detach(self, x: Tensor) -> Tensor:
        return x.detach()

    def constant(self, values: Sequence[float], dtype: str, like: Tensor) -> Tensor:
        """A vector on the device of `like`."""
        raise NotImplementedError

    def arange(self, count: Any, like: Tensor) -> Tensor:
        """In int32."""
        raise NotImplementedError

    def read(self, x: Tensor) -> NDArray[Any] | None:
        """The values, or None if getting them is impossible or means waiting for a device."""
        return None

    def move(self, x: Tensor, like: Tensor) -> Tensor:
        return x

    def materialize(self, x: Tensor) -> Tensor:
        """A result as a kernel would give it: dense, and no view of an input."""
        return x

    def has_float64(self, like: Tensor) -> bool:
        return self.dtype(like) == "float64"

    def shape(self, x: Tensor) -> list[Any]:
        """A size that a graph leaves open is a tensor."""
        return list(x.shape)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self.ops.sigmoid(x)

    def concat(self, parts: list[Tensor], axis: int) -> Tensor:
        return self.ops.concatenate(parts, axis)

    def swap(self, x: Tensor, first: int, second: int) -> Tensor:
        return self.ops.swapaxes(x, first, second)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        """The rows at a vector of valid indices."""
        return self.ops.take(x, indices, 0)

    def scan(self, step: Step, state: Tensors, tokens: Tensors) -> tuple[Tensors, Tensors]:
        """As `jax.lax.scan`, over at least one token."""
        length = tokens[0].shape[0]
        if length is None or length < 0:
            raise ValueError("SeqFuse's fallback needs a graph in which seq_len is known")
        outputs = []
        for token in zip(*[self.unstack(x) for x in tokens], strict=True):
            state, output = step(state, token)
            outputs.append(output)
        return state, tuple([self.ops.stack(list(each), 0) for each in zip(*outputs, strict=True)])

    def pull_back(self, function: Callable[[Tensor], Tensors], x: Tensor, grads: Tensors) -> Tensor:
        """The gradient of x, from those of the function's results."""
        raise NotImplementedError

    def unstack(self, x: Tensor) -> Sequence[Tensor]:
        return self.ops.unstack(x)  # type: ignore[no-any-return]
