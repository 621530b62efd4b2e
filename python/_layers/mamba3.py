"""The Mamba-3 block, with the names and shapes of `mamba_ssm`'s single-input module."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .toolkit import Tensor, Toolkit, Uniform, check_divides, check_sizes, check_tokens

_NORM_EPS = 1e-5


class Block:
    """Mamba-3's mixer: a projection, `fused_mamba3_scan`, and a projection back.

    Args:
        d_model: The channels of the input and the output.
        d_state: The scan's key_dim.
        expand: The scan has `expand * d_model` channels.
        headdim: The scan's value_dim.
        ngroups: The number of heads of q and k.
        rope_fraction: The share of d_state that turns.
        dt_min: The heads' first dt lie evenly on a log scale from here to dt_max.
        dt_max: See dt_min.
        dt_init_floor: The least first dt.
        A_floor: The least rate of decay.
        is_outproj_norm: Whether to normalise each head before its gate.
    """

    _kit: Toolkit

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
    ) -> None:
        super().__init__()
        name, kit = "Mamba3", self._kit
        check_sizes(name, d_model=d_model, d_state=d_state, headdim=headdim, ngroups=ngroups)
        inner, angles = int(expand * d_model), int(d_state * rope_fraction) // 2
        check_sizes(name, 1, **{"expand * d_model": inner})
        check_divides(name, "headdim", headdim, "expand * d_model", inner)
        heads = inner // headdim
        check_divides(name, "ngroups", ngroups, "the number of heads", heads)
        if not 1 <= angles <= d_state // 2:
            problem = f"must turn from one pair to all of d_state, but is {rope_fraction}"
            raise ValueError(f"{name}: rope_fraction {problem}")
        if not 0 < dt_min <= dt_max:
            raise ValueError(f"{name}: dt_min must be above 0 and at most dt_max, but is {dt_min}")
        self.d_model, self.d_state, self.headdim, self.ngroups = d_model, d_state, headdim, ngroups
        self.nheads, self.A_floor, self.is_outproj_norm = heads, A_floor, is_outproj_norm
        self._widths = [*[inner] * 2, *[ngroups * d_state] * 2, *[heads] * 3, angles]

        dt = np.maximum(np.geomspace(dt_min, dt_max, 2 * heads + 1)[1::2], dt_init_floor)
        self.in_proj = kit.linear(Uniform((sum(self._widths), d_model), d_model**-0.5))
        self.dt_bias = kit.parameter(dt + np.log(-np.expm1(-dt)))  # the inverse of softplus
        self.B_bias = kit.parameter(np.ones((heads, 1, d_state)))
        self.C_bias = kit.parameter(np.ones((heads, 1, d_state)))
        self.B_norm = kit.holder(weight=np.ones(d_state))
        self.C_norm = kit.holder(weight=np.ones(d_state))
        self.D = kit.parameter(np.ones(heads))
        if is_outproj_norm:
            self.norm = kit.holder(weight=np.ones(inner))
        self.out_proj = kit.linear(Uniform((d_model, inner), inner**-0.5))

    def forward(
        self, u: Tensor, state: Sequence[Tensor] | None = None, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns the output, and the scan's state for the next call.

        u is `[batch_size, seq_len, d_model]`.
        """
        kit = self._kit
        check_tokens(kit, "Mamba3", "u", u, self.d_model)
        z, v, k, q, dt, decay, trap, angles = kit.split(self.in_proj(u), self._widths)
        dt = kit.ops.softplus(kit.widened(dt) + kit.widened(self.dt_bias))
        adt = -dt * kit.ops.softplus(kit.widened(decay)).clip(min=self.A_floor)
        groups, heads = [self.ngroups, self.d_state], [self.nheads, self.headdim]
        q = kit.cast_like(self._normed(q.unflatten(2, groups), self.C_norm.weight), v)
        k = kit.cast_like(self._normed(k.unflatten(2, groups), self.B_norm.weight), v)
        v, z = v.unflatten(2, heads), z.unflatten(2, heads)
        y, after = kit.functional.fused_mamba3_scan(
            q,
            k,
            v,
            kit.swap_last(adt),
            kit.swap_last(dt),
            kit.swap_last(trap),
            self.C_bias.flatten(1),
            self.B_bias.flatten(1),
            angles.unsqueeze(2),
            self.D,
            None if self.is_outproj_norm else z,
            state,
            True,
            cu_seqlens,
        )
        if self.is_outproj_norm:
            normed = self._normed(y, self.norm.weight.reshape(heads))
            y = kit.cast_like(normed * kit.ops.silu(kit.widened(z)), y)
        return self.out_proj(y.flatten(2)), after

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        x = self._kit.widened(x)
        return x * ((x * x).mean(-1, keepdim=True) + _NORM_EPS).rsqrt() * self._kit.widened(weight)
