"""Reads the YAML into Op records, and links each op to the one that differentiates it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from .entry import Entry, read_entries
from .serving import serving_variants
from .sharding import read_splits
from .spec import ATTR_TYPES, Gradient, Input, Op, Output, Source, camel_case
from .summary import summary_variant

_SHARED = ("args", "output", "optional", "infer_meta.func", "kernel.func", "kernel.data_type")
FORWARD_FIELDS = (
    "op",
    *_SHARED,
    "intermediate",
    "added",
    "pool",
    "serving",
    "summary",
    "internal",
    "data_transform.skip_transform",
    "dynamic_attrs",
    "learnable",
    "linear_in",
    "save_attr",
    "sharding",
    "backward",
    "doc",
)
BACKWARD_FIELDS = ("backward_op", "forward", *_SHARED, "only_with", "no_need_buffer")


def read_ops(folder: Path) -> dict[str, Op]:
    """Every op by name: each forward op, then its backward ops."""
    forwards = read_entries(folder / "fused_ops.yaml", FORWARD_FIELDS)
    backwards = read_entries(folder / "fused_backward.yaml", BACKWARD_FIELDS)
    for entry in backwards.values():
        entry.text("forward")
        owner = forwards[entry.names("forward", forwards)[0]]
        if entry.name != f"{owner.name}_grad":
            raise entry.error("backward_op", f"must be named {owner.name}_grad")
        if owner.names("backward", backwards) != (entry.name,):
            raise owner.error("backward", f"must be {entry.name}, which names this op")

    ops: list[Op] = []
    for entry in forwards.values():
        forward = _forward(entry)
        if "pool" in entry:
            ops += serving_variants(entry, forward)
        if "summary" in entry:
            ops.append(summary_variant(entry, forward))
        names = entry.names("backward", backwards)
        if names and names != (f"{entry.name}_grad",):
            raise entry.error("backward", f"must be {entry.name}_grad")
        ops += _with_gradients(entry, forward, backwards[names[0]]) if names else [forward]
    return {op.name: op for op in ops}


def _data_inputs(entry: Entry, tensors: list[str]) -> tuple[str, ...]:
    entry.text("kernel.data_type")
    return entry.names("kernel.data_type", tensors)


def _functions(entry: Entry) -> tuple[str, str, str]:
    kernel = camel_case(entry.identifier("kernel.func")) + "Kernel"
    return camel_case(entry.name), entry.identifier("infer_meta.func"), kernel


def _forward(entry: Entry) -> Op:
    if "_grad" in entry.name:
        raise entry.error("op", "must not contain '_grad', by which Paddle knows backward ops")
    tensors, attrs = entry.arguments()
    outputs = entry.outputs(taken=[*tensors, *(attr.name for attr in attrs)])
    optional = entry.names("optional", [*tensors, *outputs])
    data_inputs = _data_inputs(entry, tensors)
    if all(name in optional for name in data_inputs):
        raise entry.error("kernel.data_type", "must name an input that is not optional")
    on_cpu = entry.names("data_transform.skip_transform", tensors)
    intermediate = entry.names("intermediate", outputs)
    whole_numbers = [attr.name for attr in attrs if attr.type == ATTR_TYPES["int64_t"]]
    dynamic = entry.names("dynamic_attrs", whole_numbers)
    flags = [attr.name for attr in attrs if attr.type == ATTR_TYPES["bool"]]
    return Op(
        entry.name,
        tuple(
            Input(name, name in optional, name in data_inputs, name in on_cpu) for name in tensors
        ),
        tuple(replace(attr, dynamic=attr.name in dynamic) for attr in attrs),
        tuple(Output(name, name in optional, name in intermediate) for name in outputs),
        *_functions(entry),
        doc=entry.text("doc"),
        internal=entry.flag("internal"),
        added=entry.names("added", [*optional, "save_indices"]),
        save_attr="".join(entry.names("save_attr", flags)[:1]),
        learnable=tuple(map(tensors.index, entry.names("learnable", tensors))),
        splits=read_splits(entry, tensors, outputs, flags),
    )


def _backward(entry: Entry, forward: Op) -> tuple[Op, Gradient]:
    tensors, attrs = entry.arguments()
    if attrs:
        raise entry.error("args", f"must list tensors only: {attrs[0].name} comes from the op")
    known = {t.name: Source("input", i) for i, t in enumerate(forward.inputs)}
    for index, output in enumerate(forward.outputs):
        known[output.name] = Source("output", index)
        known[f"{output.name}_grad"] = Source("grad", index)
    forward_inputs = [tensor.name for tensor in forward.inputs]
    saved = [name for name in tensors if name in forward_inputs]
    only_with = entry.mapping("only_with", saved, [t.name for t in forward.inputs if t.optional])
    data_inputs = _data_inputs(entry, tensors)

    inputs, sources = [], []
    for name in tensors:
        if name not in known:
            raise entry.error(
                "args", f"'{name}' is no input, output or output gradient of {forward.name}"
            )
        source = replace(
            known[name], only_with=tuple(map(forward.input_index, only_with.get(name, ())))
        )
        model = (forward.inputs if source.kind == "input" else forward.outputs)[source.position]
        optional = model.optional or source.kind == "grad" or name in only_with
        on_cpu = isinstance(model, Input) and model.skip_transform
        inputs.append(Input(name, optional, name in data_inputs, on_cpu))
        sources.append(source)

    outputs = entry.outputs(taken=tensors)
    for name in outputs:
        if not name.endswith("_grad") or name.removesuffix("_grad") not in forward_inputs:
            raise entry.error("output", f"'{name}' is not <an input of {forward.name}>_grad")
    targets = tuple(forward.input_index(name.removesuffix("_grad")) for name in outputs)
    may_lack = entry.names("optional", outputs)
    results = tuple(Output(name, name in may_lack) for name in outputs)
    op = Op(
        entry.name,
        tuple(inputs),
        forward.attrs,
        results,
        *_functions(entry),
        order=1,
        splits=forward.splits,
    )
    given = [name for name in tensors if known[name].kind == "output"]
    unread = tuple(known[name].position for name in entry.names("no_need_buffer", given))
    return op, Gradient(op.name, tuple(sources), targets, no_need_buffer=unread)


def _with_gradients(entry: Entry, forward: Op, backward_entry: Entry) -> list[Op]:
    backward, gradient = _backward(backward_entry, forward)
    forward = replace(forward, gradient=gradient)
    differentiable = [output.name.removesuffix("_grad") for output in backward.outputs]
    linear = entry.names("linear_in", differentiable)
    if not linear:
        return [forward, backward]

    # The backward op of a linear map is its transpose, whose own backward op is the map again.
    backward_inputs = [tensor.name for tensor in backward.inputs]
    sources = []
    for tensor in forward.inputs:
        if tensor.name in linear:
            sources.append(Source("grad", differentiable.index(tensor.name)))
        elif tensor.name in backward_inputs:
            sources.append(Source("input", backward_inputs.index(tensor.name)))
        else:
            raise entry.error("linear_in", f"needs {tensor.name} in the args of {backward.name}")
    again = replace(
        forward,
        name=f"{backward.name}_grad",
        inputs=tuple(
            replace(t, optional=t.optional or t.name in linear, is_data=t.name in linear)
            for t in forward.inputs
        ),
        outputs=tuple(replace(output, optional=True) for output in forward.outputs),
        order=2,
    )
    grads = [f"{output.name}_grad" for output in forward.outputs]
    second = Gradient(
        again.name,
        tuple(sources),
        tuple(backward_inputs.index(name) if name in backward_inputs else None for name in grads),
        tuple(backward_inputs.index(name) for name in differentiable if name not in linear),
    )
    return [forward, replace(backward, gradient=second), again]
