"""The typed records that the YAML is read into.

Source, Gradient and Axis reach run time as their `repr`, which python/_runtime/spec.py reads back.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class AttrType:
    """How an attribute's YAML type is spelled in each output."""

    cpp: str
    python: str
    schema: str  # in a torch.library schema
    converter: str  # the function in python/_runtime/attributes.py that checks a value


ATTR_TYPES = {
    "bool": AttrType("bool", "bool", "bool", "as_bool"),
    "int64_t": AttrType("int64_t", "int", "int", "as_int"),
    "double": AttrType("double", "float", "float", "as_float"),
    "str": AttrType("std::string", "str", "str", "as_str"),
    "int64_t[]": AttrType("std::vector<int64_t>", "Sequence[int]", "int[]", "as_ints"),
    "double[]": AttrType("std::vector<double>", "Sequence[float]", "float[]", "as_floats"),
}

Default = bool | int | float | str | tuple[int | float, ...]


@dataclass(frozen=True)
class Attr:
    name: str
    type: AttrType
    default: Default | None  # None if the caller must give it
    dynamic: bool = False  # no output shape depends on it, so a compiled graph may vary it


@dataclass(frozen=True)
class Input:
    name: str
    optional: bool = False
    is_data: bool = False  # it is named in `kernel.data_type`
    skip_transform: bool = False


@dataclass(frozen=True)
class Output:
    name: str
    optional: bool = False
    intermediate: bool = False
    overwrites: int = -1  # the index of the input whose memory it takes, if any


@dataclass(frozen=True)
class Source:
    """Where an input of a backward op comes from, in the op that it differentiates."""

    kind: Literal["input", "output", "grad"]
    position: int = 0  # of the input, of the output, or of the output whose gradient it is
    only_with: tuple[int, ...] = ()  # indices of inputs


@dataclass(frozen=True)
class Gradient:
    """How an op is differentiated by another one."""

    op: str
    sources: tuple[Source, ...]  # for each input of the other op
    targets: tuple[int | None, ...]  # for each of its outputs, the input whose gradient it is
    unless: tuple[int, ...] = ()  # inputs that rule this gradient out when they are given
    no_need_buffer: tuple[int, ...] = ()  # outputs of which the other op reads no element


@dataclass(frozen=True)
class Axis:
    """Where a tensor has a dimension that can be split."""

    plain: int
    flag: str = ""  # a bool attribute, with which the axis is `flagged` instead
    flagged: int = 0
    broadcasts: bool = False  # the tensor may have a size of 1 there, or too few axes


@dataclass(frozen=True)
class Op:
    name: str
    inputs: tuple[Input, ...]
    attrs: tuple[Attr, ...]
    outputs: tuple[Output, ...]
    struct: str  # its C++ arguments are <struct>Args and <struct>Outs
    infer_meta: str
    kernel: str
    gradient: Gradient | None = None
    order: int = 0  # 0 for a forward op, 1 for its backward op, 2 for that one's backward op
    doc: str = ""
    internal: bool = False  # it has a binding, but no public function
    variant_of: str = ""  # the op whose wrapper, InferMeta and kernel a variant shares
    added: tuple[str, ...] = ()  # the inputs that it has gained since its release
    save_attr: str = ""  # the bool attribute that asks for the intermediates
    learnable: tuple[int, ...] = ()  # the inputs that only the fallback differentiates
    splits: tuple[dict[str, Axis], ...] = ()  # for each dimension, by the forward op's tensors

    @property
    def data_inputs(self) -> tuple[int, ...]:
        return tuple(index for index, tensor in enumerate(self.inputs) if tensor.is_data)

    @property
    def results(self) -> tuple[Output, ...]:
        """The outputs that the user sees."""
        return tuple(output for output in self.outputs if not output.intermediate)

    @property
    def overwritten(self) -> dict[int, int]:
        """For each output that is made in place, the index of its input."""
        return {i: x.overwrites for i, x in enumerate(self.outputs) if x.overwrites >= 0}

    @property
    def public_name(self) -> str:
        """What errors call the op."""
        return self.variant_of or self.name

    def axes(self, split: dict[str, Axis], of: Iterable[Input | Output]) -> tuple[Axis | None, ...]:
        """A gradient is split along the same axis as its tensor."""
        return tuple(split.get(x.name) or split.get(x.name.removesuffix("_grad")) for x in of)

    def input_index(self, name: str) -> int:
        return [tensor.name for tensor in self.inputs].index(name)


def element_name(array: str, index: int) -> str:
    """Of an array's tensor: `weight_3`, or for its gradient `weight_3_grad`."""
    stem = array.removesuffix("_grad")
    return f"{stem}_{index}{array.removeprefix(stem)}"


def array_of(name: str) -> str:
    """The array that a tensor belongs to, or else an empty string."""
    array, count = re.subn(r"_\d+(?=(_grad)?$)", "", name)
    return array if count else ""


def camel_case(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))
