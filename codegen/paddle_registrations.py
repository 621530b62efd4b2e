"""The custom ops that stand for one YAML op in Paddle: the op, and its two derivatives.

There must be few: python/_paddle/registry.py says why.
Saved programs record the names made here: they never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .spec import Op

OPTIONAL = "@OPTIONAL"  # Paddle lets a tensor be absent only if its name says so
LEAN = "__lean"


@dataclass(frozen=True)
class Registration:
    """One custom op. Its slots map Paddle's name for a tensor to the index in `op`, or to -1."""

    name: str
    order: int
    op: str  # empty for a derivative that does not exist: running it raises
    inputs: dict[str, int]
    outputs: dict[str, int]
    refused: tuple[str, ...] = ()  # inputs with which this derivative does not exist


def registrations(op: Op, ops: dict[str, Op]) -> list[Registration]:
    """The first is the one to call.

    Paddle saves whatever a backward op names, so `only_with` brings a second, lean form. An op with
    `added` inputs has a new name, and its released one opens the programs that lack them.
    """
    added = [tensor.name for tensor in op.inputs if tensor.name in op.added]
    forms: list[tuple[str, Sequence[str]]] = [("", added)]
    if added:
        forms.insert(0, (f"__{'_'.join(added)}", ()))
    if op.gradient and any(source.only_with for source in op.gradient.sources):
        forms.append((forms[0][0] + LEAN, ()))
    found = []
    for suffix, left_out in forms:
        found.append(_forward(op, ops, suffix, left_out))
        while op.gradient and found[-1].order < 2:
            found.append(_derivative(found[-1], ops))
        if not op.gradient:
            found.append(_refusal(found[-1], op))
    return found


def _forward(op: Op, ops: dict[str, Op], suffix: str, left_out: Sequence[str]) -> Registration:
    # A gradient is named after its tensor, so that name must also allow for an absent gradient.
    may_lack_gradient = set()
    if op.gradient:
        pairs = zip(op.gradient.targets, ops[op.gradient.op].outputs, strict=True)
        may_lack_gradient = {target for target, output in pairs if output.optional}
    inputs = {
        tensor.name + OPTIONAL * (tensor.optional or index in may_lack_gradient): index
        for index, tensor in enumerate(op.inputs)
        if tensor.name not in left_out
    }
    outputs = {x.name + OPTIONAL * x.optional: index for index, x in enumerate(op.outputs)}
    return Registration(f"seqfuse_{op.name}{suffix}", 0, op.name, inputs, outputs)


def _refusal(of: Registration, op: Op) -> Registration:
    """Paddle 2.6's `to_static` wants a backward op even where nothing needs a gradient."""
    overwritten = {output.overwrites for output in op.outputs}
    inputs = [
        name
        for name, index in of.inputs.items()
        if OPTIONAL not in name and index not in overwritten
    ]
    unread = dict.fromkeys([f"{next(iter(of.outputs))}@GRAD", *inputs], -1)
    return Registration(of.name, 1, "", unread, {f"{name}@GRAD": -1 for name in inputs})


def _derivative(of: Registration, ops: dict[str, Op]) -> Registration:
    op = ops[of.op]
    inputs = {index: name for name, index in of.inputs.items()}
    names = {
        "input": inputs,
        "output": {index: name for name, index in of.outputs.items()},
        "grad": {index: f"{name}@GRAD" for name, index in of.outputs.items()},
    }
    if op.gradient is None:
        # Without this op Paddle would silently leave terms out of a second derivative.
        outputs = [f"{name}@GRAD" for name in of.inputs if name.endswith("@GRAD")]
        outputs += [f"{name}@NEW" for name in of.outputs if name.removesuffix("@GRAD") in of.inputs]
        unread = dict.fromkeys([*names["grad"].values(), *of.inputs], -1)
        return Registration(of.name, of.order + 1, "", unread, dict.fromkeys(outputs, -1))
    # Output gradients come first: if the first input is absent, Paddle 3 expects no outputs.
    sources = sorted(enumerate(op.gradient.sources), key=lambda item: item[1].kind != "grad")
    return Registration(
        of.name,
        of.order + 1,
        op.gradient.op,
        {
            names[source.kind][source.position]: index
            for index, source in sources
            if source.position in names[source.kind]
            and not (source.only_with and of.name.endswith(LEAN))
        },
        {
            f"{inputs[target]}@GRAD": index
            for index, target in enumerate(op.gradient.targets)
            if target is not None
        },
        tuple(inputs[index] for index in op.gradient.unless),
    )
