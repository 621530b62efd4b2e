"""The Mamba-3 block, with the names and shapes of `mamba_ssm`'s module."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._runtime import attributes
from . import mamba3_activation as activation
from . import serving
from .parts import check_dt_range, dt_bias, linear
from .toolkit import (
    Constant,
    Factory,
    Tensor,
    Toolkit,
    as_eps,
    check_divides,
    check_sizes,
    check_tokens,
)
from .weight_decay import MarksNoWeightDecay

_HIGHEST_RANK = 16


class RMSNorm:
    """Normalises the last axis, and gates it if z is given. The weight may span several heads."""

    _kit: Toolkit

    def __init__(self, shape: list[int], eps: float, factory: Factory) -> None:
        super().__init__()
        self.weight_shape, self.eps = shape, eps
        factory.add(self, weight=Constant((math.prod(shape),), 1.0))

    def forward(self: Any, x: Tensor, z: Tensor | None = None) -> Tensor:
        """With z, the heads come as one axis."""
        kit = self._kit
        if kit.is_tensor(z):  # Paddle's default tracer breaks the graph at `z is None`
            options = {"eps": self.eps, "group_size": self.weight_shape[-1]}
            return kit.functional.fused_gated_rms_norm(x, z, self.weight, **options)
        wide = kit.upcast(x)
        normed = wide * ((wide * wide).mean(-1, keepdim=True) + self.eps).rsqrt()
        return kit.cast_like(normed * kit.upcast(self.weight), x)

    def extra_repr(self) -> str:
        return f"{self.weight_shape}, eps={self.eps}"


class FusedNorm(RMSNorm):
    """A norm that is part of a larger op.

    Offloading and sharding provide a layer's parameters only while it is being called. So this one
    is called with a function and its first arguments, and adds the weight to those.
    """

    def forward(self: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments, self.weight)


class Block(MarksNoWeightDecay):
    """Mamba-3's mixer: a projection, the single-input or multi-input scan, and a projection back.

    Args:
        d_model: The channels of the input and the output.
        d_state: The scan's key_dim.
        expand: The scan has `expand * d_model` channels.
        headdim: The scan's value_dim.
        ngroups: The number of heads of q and k.
        rope_fraction: The share of d_state that rotates.
        dt_min: The heads' first dt lie evenly on a log scale from here to dt_max.
        dt_max: See dt_min.
        dt_init_floor: The least first dt.
        A_floor: The least rate of decay.
        is_outproj_norm: Whether to normalise each head before its gate.
        is_mimo: Whether to run `fused_mamba3_mimo_scan` instead of `fused_mamba3_scan`.
        mimo_rank: With is_mimo, the number of inputs and outputs that share a state, 1 to 16.
        fuse_pregate_headwise_norm: As in `mamba_ssm`. No result depends on it.
        A_activation: What makes the rate of decay positive: "softplus" or "heavy_tail". By default
            fresh weights use softplus, and a checkpoint must record its own.
        norm_eps: The eps of `B_norm`, `C_norm` and `norm`.
        chunk_size: As in `mamba_ssm`. No result depends on it.
        layer_idx: As in `mamba_ssm`. The layer only keeps it.
        device: The parameters' device. By default the framework's.
        dtype: The parameters' dtype. By default the framework's.
    """

    _kit: Toolkit
    _norm_type: type[RMSNorm]
    _fused_norm_type: type[FusedNorm]
    is_mimo, mimo_rank = False, 1  # for layers that were pickled without them
    _no_weight_decay_names = ("dt_bias", "D")
    # Each framework keeps the weights' activation where its checkpoints can carry it.
    _start_activation: Any
    _record_activation: Any
    _weights_activation: Any

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        *,
        fuse_pregate_headwise_norm: bool = True,
        A_activation: str | None = None,
        norm_eps: float = 1e-5,
        chunk_size: int = 64,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name = "Mamba3"
        check_sizes(name, d_model=d_model, d_state=d_state, headdim=headdim, ngroups=ngroups)
        check_sizes(name, chunk_size=chunk_size)
        check_sizes(name, 0, layer_idx=layer_idx)
        inner, angles = int(expand * d_model), int(d_state * rope_fraction) // 2
        check_sizes(name, 1, **{"expand * d_model": inner})
        check_divides(name, "headdim", headdim, "expand * d_model", inner)
        heads = inner // headdim
        check_divides(name, "ngroups", ngroups, "the number of heads", heads)
        if not 1 <= angles <= d_state // 2:
            problem = f"must rotate from one pair to all of d_state, but is {rope_fraction}"
            raise ValueError(f"{name}: rope_fraction {problem}")
        check_dt_range(name, dt_min, dt_max)
        rank = attributes.as_int(name, "mimo_rank", mimo_rank) if is_mimo else 1
        if not 1 <= rank <= _HIGHEST_RANK:
            raise ValueError(f"{name}: mimo_rank must be 1 to {_HIGHEST_RANK}, but is {rank}")
        eps, factory = as_eps(name, norm_eps), self._kit.factory(name, device, dtype)
        self.d_model, self.d_state, self.headdim, self.ngroups = d_model, d_state, headdim, ngroups
        self.nheads, self.A_floor, self.is_outproj_norm = heads, A_floor, is_outproj_norm
        self.chunk_size, self.layer_idx = chunk_size, layer_idx
        self.is_mimo, self.mimo_rank = bool(is_mimo), rank
        self._stated_activation = None if A_activation is None else activation.checked(A_activation)
        self._widths = [*[inner] * 2, *[rank * ngroups * d_state] * 2, *[heads] * 3, angles]

        self.in_proj = linear(factory, d_model, sum(self._widths))
        factory.add(self, dt_bias=dt_bias(heads, dt_min, dt_max, dt_init_floor))
        bias = Constant((heads, rank, d_state), 1.0)
        factory.add(self, B_bias=bias, C_bias=bias)
        self.B_norm = self._fused_norm_type([d_state], eps, factory)
        self.C_norm = self._fused_norm_type([d_state], eps, factory)
        if is_mimo:
            ones, mean = (Constant((heads, rank, headdim), value) for value in (1.0, 1 / rank))
            factory.add(self, mimo_x=mean, mimo_z=ones, mimo_o=mean)
        factory.add(self, D=Constant((heads,), 1.0))
        if is_outproj_norm:
            norm_type = self._fused_norm_type if is_mimo else self._norm_type
            self.norm = norm_type([heads, headdim], eps, factory)
        self.out_proj = linear(factory, inner, d_model)
        self._mark_no_weight_decay()
        self._start_activation()

    @property
    def A_activation(self) -> str | None:
        """The one that was stated, or else that of the weights, if known. Setting it states it."""
        return self._stated_activation or self._weights_activation()

    @A_activation.setter
    def A_activation(self, name: str) -> None:
        self._stated_activation = activation.checked(name)
        self._record_activation(name)

    def forward(
        self: Any,
        u: Tensor,
        state: Sequence[Tensor] | None = None,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
        state_indices: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        save_indices: Tensor | None = None,
        snapshot_every: int | None = None,
        sequence_group: Any = None,
    ) -> tuple[Any, ...]:
        """Returns the output, and the scan's state for the next call.

        u is `[batch_size, seq_len, d_model]`. The arguments from `cu_seqlens` on are those of
        the scans, and snapshots come as one more result.
        """
        kit = self._kit
        check_tokens(kit, "Mamba3", "u", u, self.d_model)
        options = cu_seqlens, mask, state_indices, has_initial_state, save_indices, snapshot_every
        batch = serving.batch_of(kit, "Mamba3", u, *options, sequence_group)
        u = serving.without_padding(kit, u, batch)
        inner, heads = self._widths[0], [self.nheads, self.headdim]
        z, v, rest = kit.split(self.in_proj(u), [inner, inner, sum(self._widths[2:])])
        q, k, adt, dt, trap, angles = self.B_norm(self._split_with, rest)
        if self.is_mimo:
            groups = [self.mimo_rank, self.ngroups, self.d_state]
            q, k = kit.split_heads(q.flatten(2), groups), kit.split_heads(k.flatten(2), groups)
        tokens = q, k, kit.split_heads(v, heads), adt, dt, trap
        scan = self._multi_input_scan if self.is_mimo else self._single_input_scan
        results = scan(tokens, angles, kit.split_heads(z, heads), state, batch)
        y = results[0].flatten(2)
        if self.is_outproj_norm and not self.is_mimo:
            y = self.norm(y, z)
        return self.out_proj(y), *results[1:]

    def make_pool(self: Any, rows: int, dtype: Any = None) -> tuple[Tensor, ...]:
        """A state of zeros with this many rows, for `state_indices`. `dtype` is not for theta."""
        pools, heads = serving.Pools(self, "Mamba3", rows, dtype), self.nheads
        return (
            pools.of_angles(heads, self._widths[-1]),
            pools.of_states(heads, self.headdim, self.d_state),
            pools.of_states(*[self.mimo_rank] * self.is_mimo, heads, self.d_state),
            pools.of_states(heads, self.headdim),
        )

    def _split_with(self: Any, x: Tensor, k_weight: Tensor) -> Any:
        return self.C_norm(self._split, x, k_weight)

    def _split(self: Any, x: Tensor, k_weight: Tensor, q_weight: Tensor) -> Any:
        groups, chosen = self.mimo_rank * self.ngroups, self._activation_for(x)
        options = {"num_groups": groups, "A_floor": self.A_floor, **chosen}
        split = self._kit.functional.fused_mamba3_split
        tensors = x, self.dt_bias, k_weight, q_weight
        results = split(*tensors, eps=self.B_norm.eps, **options)
        if self.C_norm.eps == self.B_norm.eps:
            return results
        return split(*tensors, eps=self.C_norm.eps, **options)[0], *results[1:]

    def _copy_by_head(self, weight: Tensor) -> Tensor:
        return weight.reshape([self.nheads, self.headdim]).clone()

    def _single_input_scan(
        self: Any,
        tokens: Sequence[Tensor],
        angles: Tensor,
        z: Tensor,
        state: Sequence[Tensor] | None,
        batch: serving.Batch,
    ) -> Any:
        q_bias, k_bias = self.C_bias.flatten(1), self.B_bias.flatten(1)
        gate = None if self.is_outproj_norm else z
        tensors = *tokens, q_bias, k_bias, angles, self.D, gate
        return serving.run(self._kit, "fused_mamba3_scan", tensors, {}, state, batch)

    def _multi_input_scan(
        self: Any,
        tokens: Sequence[Tensor],
        angles: Tensor,
        z: Tensor,
        state: Sequence[Tensor] | None,
        batch: serving.Batch,
    ) -> Any:
        weights = self.C_bias, self.B_bias, self.mimo_x, self.mimo_z, self.mimo_o
        norm = {}
        if self.is_outproj_norm:
            norm = {"norm_weight": self.norm(self._copy_by_head), "norm_eps": self.norm.eps}
        tensors = *tokens, *weights, angles, self.D, z
        return serving.run(self._kit, "fused_mamba3_mimo_scan", tensors, norm, state, batch)

    def extra_repr(self) -> str:
        sizes = f"d_state={self.d_state}, headdim={self.headdim}, ngroups={self.ngroups}"
        if self.is_mimo:
            sizes += f", mimo_rank={self.mimo_rank}"
        return f"{self.d_model}, {sizes}, A_activation={self.A_activation!r}"
