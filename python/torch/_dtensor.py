"""PyTorch's DTensor, as `_runtime/mesh.py` needs it."""

from __future__ import annotations

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._runtime.mesh import Engine

ENGINE = Engine(
    Shard,
    Replicate,
    Partial,
    mesh_of=lambda x: x.device_mesh if isinstance(x, DTensor) else None,
    axis_of=lambda placement: placement.dim if type(placement) is Shard else None,
    redistribute=lambda x, mesh, placements: x.redistribute(mesh, placements),
    to_local=lambda x, _, placements: x.to_local(grad_placements=placements),
    from_local=lambda x, mesh, placements: DTensor.from_local(x, mesh, placements),
)
