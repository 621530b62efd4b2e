"""Paddle 3's distributed tensors, as `_runtime/mesh.py` needs them.

The SPMD hook of Paddle's custom ops pairs rules with the wrong inputs once an optional one is
absent, so the rules are applied here instead.
"""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel import api

from .._runtime.mesh import Engine


def _to_local(x: Any, mesh: Any, placements: list[Any]) -> Any:
    local = api.dtensor_to_local(x, mesh, placements)
    if paddle.in_dynamic_mode() and not local.stop_gradient:
        local.register_hook(lambda grad: grad.contiguous())  # Paddle would ignore its strides
    return local


ENGINE = Engine(
    dist.Shard,
    dist.Replicate,
    dist.Partial,
    mesh_of=lambda x: x.process_mesh if x.is_dist() else None,
    axis_of=lambda placement: placement.get_dim() if placement.is_shard() else None,
    redistribute=dist.reshard,
    to_local=_to_local,
    from_local=api.dtensor_from_local,
)
