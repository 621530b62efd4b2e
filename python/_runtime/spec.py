"""The records in `specs.py`, which is generated from the YAML. codegen/spec.py explains them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .attributes import wrong_type
from .precision import TF32_SWITCHES

Meta = tuple[Sequence[Any], str]  # a shape and a dtype's name


class Source(NamedTuple):
    kind: str
    position: int
    only_with: tuple[int, ...]


class Gradient(NamedTuple):
    op: str
    sources: tuple[Source, ...]
    targets: tuple[int | None, ...]
    unless: tuple[int, ...]
    no_need_buffer: tuple[int, ...]

    def exists_for(self, inputs: Sequence[object]) -> bool:
        return all(inputs[index] is None for index in self.unless)

    def saved(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The backward op's inputs, with None for the gradients."""
        pools = {"input": inputs, "output": outputs, "grad": (None,) * len(outputs)}
        return [
            pools[kind][position]
            if not only_with or any(inputs[index] is not None for index in only_with)
            else None
            for kind, position, only_with in self.sources
        ]

    def completed(self, saved: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
        """The backward op's inputs."""
        return [
            grads[source.position] if source.kind == "grad" else tensor
            for source, tensor in zip(self.sources, saved, strict=True)
        ]


class Axis(NamedTuple):
    plain: int
    flag: str
    flagged: int
    broadcasts: bool


class Split(NamedTuple):
    """A dimension along which the op's work can be split, and each tensor's axis for it."""

    inputs: tuple[Axis | None, ...]
    outputs: tuple[Axis | None, ...]


class Spec(NamedTuple):
    name: str
    public_name: str
    inputs: tuple[str, ...]
    optional: tuple[str, ...]
    skip_transform: tuple[str, ...]
    data_inputs: tuple[int, ...]
    attrs: tuple[str, ...]
    defaults: dict[str, Any]
    dynamic: tuple[str, ...]
    save_attr: str
    learnable: tuple[int, ...]
    outputs: tuple[str, ...]
    intermediate: tuple[str, ...]
    overwritten: dict[int, int]
    gradient: Gradient | None
    splits: tuple[Split, ...]

    @property
    def serves(self) -> bool:
        """Whether it is a serving variant, which has no gradient."""
        return self.name != self.public_name and not self.summarises

    @property
    def summarises(self) -> bool:
        return self.name == f"{self.public_name}_summary"

    @property
    def differentiable(self) -> tuple[int, ...]:
        targets = self.gradient.targets if self.gradient else ()
        return tuple([target for target in targets if target is not None])

    def check_inputs(
        self, inputs: Sequence[object], is_tensor: Callable[[object], bool], expected: str
    ) -> None:
        """Raises unless each input is a tensor, or an optional one left out."""
        for name, x in zip(self.inputs, inputs, strict=True):
            if not (name in self.optional if x is None else is_tensor(x)):
                raise wrong_type(self.public_name, name, expected, x)

    def without_saving(self, attrs: Sequence[Any]) -> tuple[Any, ...]:
        """The attributes for a call that no backward pass follows."""
        pairs = zip(self.attrs, attrs, strict=True)
        return tuple([False if name == self.save_attr else value for name, value in pairs])

    def with_precision(self, attrs: Sequence[Any], resolve: Callable[[str], str]) -> Sequence[Any]:
        """The attributes with the present setting in place of the name of a TF32 switch."""
        if "precision" not in self.attrs:
            return attrs
        index = self.attrs.index("precision")
        if attrs[index] not in TF32_SWITCHES:
            return attrs
        return (*attrs[:index], resolve(attrs[index]), *attrs[index + 1 :])

    def settings(self, attrs: Sequence[Any]) -> list[str]:
        """The attributes as `Call::SetAttribute` reads them."""
        return [
            f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
            for name, value in zip(self.attrs, attrs, strict=True)
        ]

    def no_tangent(self) -> RuntimeError:
        name = self.public_name.partition("_grad")[0]
        return RuntimeError(f"{name}: this call has no forward-mode derivative")

    def no_gradient(self) -> RuntimeError:
        order = "second derivative" if self.name.endswith("_grad") else "gradient"
        name = self.public_name.partition("_grad")[0]
        return RuntimeError(f"{name}: this call has no {order}")
