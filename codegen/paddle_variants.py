"""The custom ops that stand for one YAML op in Paddle.

Paddle's static backward pass fails when a differentiable input is absent. So an op is registered
once for each combination of its optional inputs that get a gradient or bring an output. Saved
programs record the names made here: they never change.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from .spec import Op


@dataclass(frozen=True)
class Registration:
    """One custom op. Its slots map Paddle's name for a tensor to the index in `op`, or to -1."""

    order: int
    op: str  # empty for a derivative that does not exist: running it raises
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True)
class Variant:
    name: str
    given: tuple[bool, ...]  # for each of the op's switches
    registrations: tuple[Registration, ...]  # the forward op, then its derivatives


def switches(op: Op) -> tuple[int, ...]:
    """The optional inputs whose presence picks the variant."""
    decisive = {op.input_index(name) for output in op.outputs for name in output.only_with}
    if op.gradient:
        decisive.update(target for target in op.gradient.targets if target is not None)
        decisive.update(index for source in op.gradient.sources for index in source.only_with)
    return tuple(index for index in sorted(decisive) if op.inputs[index].optional)


def variants(op: Op, ops: dict[str, Op]) -> list[Variant]:
    found = []
    for given in product((False, True), repeat=len(switches(op))):
        state = dict(zip(switches(op), given, strict=True))
        suffix = "".join(f"__{op.inputs[index].name}" for index in state if state[index])
        chain = [_forward(op, ops, state)]
        while op.gradient and len(chain) < 3:
            chain.append(_derivative(chain[-1], ops))
        found.append(Variant(f"seqfuse_{op.name}{suffix}", given, tuple(chain)))
    return found


def _forward(op: Op, ops: dict[str, Op], state: dict[int, bool]) -> Registration:
    # Paddle names a gradient after its tensor, and lets it be absent only if that name says so.
    may_lack_gradient = set()
    if op.gradient:
        pairs = zip(op.gradient.targets, ops[op.gradient.op].outputs, strict=True)
        may_lack_gradient = {target for target, output in pairs if output.optional}
    inputs = {}
    for index, tensor in enumerate(op.inputs):
        if state.get(index, True):
            optional = (tensor.optional and index not in state) or index in may_lack_gradient
            inputs[tensor.name + "@OPTIONAL" * optional] = index
    outputs = {
        output.name: index
        for index, output in enumerate(op.outputs)
        if not output.only_with or any(state[op.input_index(name)] for name in output.only_with)
    }
    return Registration(0, op.name, inputs, outputs)


def _derivative(of: Registration, ops: dict[str, Op]) -> Registration:
    names = {
        "input": {index: name for name, index in of.inputs.items()},
        "output": {index: name for name, index in of.outputs.items()},
        "grad": {index: f"{name}@GRAD" for name, index in of.outputs.items()},
    }
    present = names["input"].keys()
    gradient = ops[of.op].gradient
    if gradient is None or present & set(gradient.unless):
        # Without this op Paddle would silently leave terms out of a second derivative.
        outputs = [f"{name}@GRAD" for name in of.inputs if name.endswith("@GRAD")]
        outputs += [f"{name}@NEW" for name in of.outputs if name.removesuffix("@GRAD") in of.inputs]
        inputs = [*names["grad"].values(), *of.inputs]
        return Registration(of.order + 1, "", dict.fromkeys(inputs, -1), dict.fromkeys(outputs, -1))
    # Output gradients come first: if the first input is absent, Paddle 3 expects no outputs.
    sources = sorted(enumerate(gradient.sources), key=lambda item: item[1].kind != "grad")
    return Registration(
        of.order + 1,
        gradient.op,
        {
            names[source.kind][source.index]: index
            for index, source in sources
            if source.index in names[source.kind]
            and (not source.only_with or present & set(source.only_with))
        },
        {
            f"{names['input'][target]}@GRAD": index
            for index, target in enumerate(gradient.targets)
            if target is not None and target in present
        },
    )
