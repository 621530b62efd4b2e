"""Makes the serving variants of an op with a `pool` field. They have no gradient."""

from __future__ import annotations

from dataclasses import replace

from .entry import Entry
from .spec import ATTR_TYPES, Attr, Input, Op, Output

ARGUMENTS = ("has_initial_state", "save_indices", "snapshot_every")


def serving_variants(entry: Entry, op: Op) -> list[Op]:
    """One on pools, which it updates in place. A scan also has one without them."""
    names = [tensor.name for tensor in op.inputs]
    pools = entry.pairs("pool", names, [output.name for output in op.outputs])
    arguments = entry.names("serving", ARGUMENTS)
    is_step = op.name.endswith("_step")
    attrs, snapshots = op.attrs, {}
    if "snapshot_every" in arguments:
        attrs = (*attrs, Attr("snapshot_every", ATTR_TYPES["int64_t"], 0))
        snapshots = {f"{output}_snapshots": output for output in pools}
    plain = replace(
        op,
        name=f"{op.name}_prefill",
        inputs=(*op.inputs, *_optional(arguments, "has_initial_state")),
        attrs=attrs,
        outputs=(*op.outputs, *[Output(name, optional=True) for name in snapshots]),
        doc="",
        variant_of=op.name,
        added=op.added if is_step else (),
        # Any sequence may name any row, so the rows are never split. A pool never broadcasts.
        splits=tuple(
            split | {name: split[output] for name, output in snapshots.items()}
            for split in op.splits
            if all(split[output].plain != 0 for output in pools)
        ),
    )
    pooled = replace(
        plain,
        name=f"{op.name.removesuffix('_step')}_pool_{'step' if is_step else 'prefill'}",
        inputs=(
            *[
                replace(x, optional=x.optional and x.name not in pools.values())
                for x in plain.inputs
            ],
            Input("state_indices"),
            *_optional(arguments, "save_indices"),
        ),
        outputs=tuple(
            Output(y.name, overwrites=names.index(pools[y.name])) if y.name in pools else y
            for y in plain.outputs
        ),
        splits=tuple(
            split | {pool: split[output] for output, pool in pools.items()}
            for split in plain.splits
        ),
    )
    return [pooled] if is_step else [plain, pooled]


def _optional(arguments: tuple[str, ...], name: str) -> list[Input]:
    return [Input(name, optional=True)] if name in arguments else []
