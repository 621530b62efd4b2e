"""How a layer hands its sequences to the ops, and makes its pools. docs/serving.md has the rules.

Paddle's tracers follow this code, and stop at a comprehension and at a tensor's `is None`.
That of 2.6 fails at a `get` of a key that is absent.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._runtime import attributes
from .toolkit import Tensor, Toolkit, check_sizes

Batch = dict[str, Any]  # the ops' keyword arguments that describe the sequences and their states

# For each scan, its step, and its names for the initial state and for returning the final one.
_USUAL = "initial_state", "output_final_state"
_SCANS = {
    "causal_conv1d": ("causal_conv1d_step", *_USUAL),
    "fused_mamba2_scan": ("fused_mamba2_step", "initial_states", "return_final_states"),
    "fused_mamba3_mimo_scan": ("fused_mamba3_mimo_step", *_USUAL),
    "fused_mamba3_scan": ("fused_mamba3_step", *_USUAL),
    "gated_delta_rule": ("gated_delta_rule_step", *_USUAL),
    "generalized_delta_rule": ("generalized_delta_rule_step", *_USUAL),
}


def batch_of(
    kit: Toolkit,
    layer: str,
    x: Tensor,
    cu_seqlens: Tensor | None,
    mask: Tensor | None,
    state_indices: Tensor | None,
    has_initial_state: Tensor | None,
    save_indices: Tensor | None,
    snapshot_every: int | None,
    sequence_group: Any,
) -> Batch:
    """The arguments of the scans, or with `save_indices` those of the steps."""
    batch = {
        "cu_seqlens": cu_seqlens,
        "mask": mask,
        "has_initial_state": has_initial_state,
        "snapshot_every": snapshot_every,
        "sequence_group": sequence_group,
    }
    if kit.is_tensor(save_indices) or save_indices is not None:
        for name, value in batch.items():
            if kit.is_tensor(value) or value is not None:
                raise ValueError(f"{layer}: {name} does not go with save_indices")
        return {"state_indices": state_indices, "save_indices": save_indices}
    if kit.is_tensor(mask):
        _check_shape(layer, "mask", mask, x.shape[:2], "[batch_size, seq_len]")
    if kit.is_tensor(cu_seqlens):
        _check_shape(layer, "cu_seqlens", cu_seqlens, [-1], "[num_sequences + 1]")
    batch["state_indices"] = state_indices
    return batch


def _check_shape(layer: str, name: str, x: Any, sizes: Sequence[int], wanted: str) -> None:
    """For what the layer reads before any op has checked it. A size of -1 is unknown."""
    fits = len(x.shape) == len(sizes)
    for axis in range(len(sizes) if fits else 0):
        fits = fits and (x.shape[axis] == sizes[axis] or x.shape[axis] < 0 or sizes[axis] < 0)
    if not fits:
        raise ValueError(f"{layer}: {name} must be {wanted}, but its shape is {list(x.shape)}")


def run(
    kit: Toolkit,
    scan: str,
    tensors: Sequence[Tensor],
    options: dict[str, Any],
    state: Any,
    batch: Batch,
) -> Any:
    """Returns y, the state, and the snapshots if they were asked for."""
    step, initial, returns = _SCANS[scan]
    if "save_indices" in batch:
        return getattr(kit.functional, step)(*tensors, state=state, **options, **batch)
    states = {initial: state, returns: True}
    return getattr(kit.functional, scan)(*tensors, **states, **options, **batch)


def paired(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    """From the results of a layer's two ops, its state, and its snapshots if there are any."""
    state = first[1], second[1]
    return (state,) if len(second) == 2 else (state, (first[2], second[2]))


def without_padding(kit: Toolkit, x: Tensor, batch: Batch) -> Tensor:
    """With 0 for the tokens that are masked, or lie after the last bound."""
    if "save_indices" in batch:
        return x
    mask, bounds = batch["mask"], batch["cu_seqlens"]
    if kit.is_tensor(mask):
        x = kit.keep(mask, x)
    if kit.is_tensor(bounds) and bounds.shape[0] != 0:  # without bounds, an op raises
        x = kit.keep(kit.steps(x, bounds) < bounds[-1:], x)
    return x


def without_skipped(kit: Toolkit, y: Tensor, batch: Batch) -> Tensor:
    """With 0 for all tokens that the ops skip, where their zeros do not make a layer's output 0."""
    rows: Tensor = batch["state_indices"]
    bounds: Tensor = None if "save_indices" in batch else batch["cu_seqlens"]
    if kit.is_tensor(rows):
        kept = (rows != -1).unsqueeze(1)
        if kit.is_tensor(bounds):
            steps, bounds = kit.steps(y, bounds), bounds.unsqueeze(1)
            kept = (kept & (bounds[:-1] <= steps) & (steps < bounds[1:])).any(0).unsqueeze(0)
        y = kit.keep(kept, y)
    return without_padding(kit, y, batch)


class Pools:
    """Makes a layer's pools of zeros, on the device of its parameters."""

    def __init__(self, layer: Any, name: str, rows: int, dtype: Any) -> None:
        check_sizes(name, rows=attributes.as_int(name, "rows", rows))
        self._kit: Toolkit = layer._kit
        self._layer, self._rows, self._dtype = name, rows, dtype
        # The largest is a projection's. Small ones may be kept in a wider dtype.
        self._like = max(layer.parameters(), key=lambda each: math.prod(each.shape)).detach()[:1]

    def of_tokens(self, *shape: int) -> Tensor:
        """In the layer's own dtype, which holds its tokens exactly."""
        return self._zeros(shape, self._like.dtype)

    def of_states(self, *shape: int) -> Tensor:
        return self.of_angles(*shape) if self._dtype is None else self._zeros(shape, self._dtype)

    def of_angles(self, *shape: int) -> Tensor:
        """Never in a half dtype."""
        return self._zeros(shape, self._kit.upcast(self._like).dtype)

    def _zeros(self, shape: Sequence[int], dtype: Any) -> Tensor:
        factory = self._kit.factory(self._layer, self._kit.device_of(self._like), dtype)
        return factory.zeros([self._rows, *shape])
