"""Makes the variant of a scan that sums up a stretch of tokens. It has no gradient."""

from __future__ import annotations

from dataclasses import replace

from .entry import Entry
from .spec import Input, Op, Output


def summary_variant(entry: Entry, op: Op) -> Op:
    """kernels/funcs/sequence/summary.h says what it takes and returns."""
    if len(entry.names("summary", [output.name for output in op.outputs])) != 1:
        raise entry.error("summary", "must name one output: the state that the scan carries")
    return replace(
        op,
        name=f"{op.name}_summary",
        inputs=(*op.inputs, Input("y_grad", optional=True), Input("state_grad", optional=True)),
        outputs=tuple(replace(y, optional=True) for y in (*op.outputs, Output("transition"))),
        doc="",
        variant_of=op.name,
        added=(),
        splits=(),
    )
