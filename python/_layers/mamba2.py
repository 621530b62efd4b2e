"""The Mamba-2 block, with `mamba_ssm`'s arguments, and its keys, which `transformers` shares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._runtime import attributes
from . import parts, serving
from .toolkit import (
    Constant,
    Tensor,
    Toolkit,
    Uniform,
    as_eps,
    check_divides,
    check_sizes,
    check_tokens,
)
from .weight_decay import MarksNoWeightDecay

_NAME = "Mamba2"


def _as_range(name: str, value: Sequence[float]) -> tuple[float, float]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise attributes.wrong_type(_NAME, name, "a pair of numbers", value)
    least, most = (attributes.as_float(_NAME, name, each) for each in value)
    if not least <= most:
        raise ValueError(f"{_NAME}: {name} must be (least, greatest), but is {value}")
    return least, most


class Block(MarksNoWeightDecay):
    """Mamba-2's mixer: projections around a convolution, `fused_mamba2_scan` and a gated norm.

    Args:
        d_model: The channels of the input and the output.
        d_state: The channels of a group of B and C.
        d_conv: The convolution's width, 1 to 8.
        conv_init: The bound of the convolution's first weights. By default `d_conv ** -0.5`.
        expand: `expand * d_model` channels lie between the projections.
        headdim: The channels of a head.
        d_ssm: How many of those channels the scan takes, by default all. The rest are a gated MLP.
        ngroups: The number of groups of B and C, and of the norm.
        A_init_range: The heads' first rates of decay lie evenly in this range.
        D_has_hdim: Whether D has a value for each channel, not for each head.
        rmsnorm: Whether the scan's output is normalised, besides being gated.
        norm_before_gate: Whether the norm comes before the gate.
        dt_min: The heads' first dt lie evenly on a log scale from here to dt_max.
        dt_max: See dt_min.
        dt_init_floor: The least first dt.
        dt_limit: The least and the greatest dt of any token.
        bias: Whether the projections have biases.
        conv_bias: Whether the convolution has a bias.
        chunk_size: As in `mamba_ssm`. No result depends on it.
        use_mem_eff_path: Likewise.
        layer_idx: As in `mamba_ssm`. The layer only keeps it.
        process_group: Must be None: the layer does not split itself over devices.
        sequence_parallel: As in `mamba_ssm`, where it has no effect without a process group.
        device: The parameters' device. By default the framework's.
        dtype: The parameters' dtype. By default the framework's.
        norm_eps: The eps of the norm.
    """

    _kit: Toolkit
    _conv_type: type[parts.ShortConvolution]
    _gated_norm_type: type[parts.GatedRMSNorm]
    _no_weight_decay_names = ("dt_bias", "A_log", "D")

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: Sequence[float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: Sequence[float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: None = None,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        norm_eps: float = 1e-5,
    ) -> None:
        super().__init__()
        check_sizes(_NAME, d_model=d_model, d_state=d_state, headdim=headdim, ngroups=ngroups)
        check_sizes(_NAME, d_ssm=d_ssm, chunk_size=chunk_size)
        check_sizes(_NAME, 0, layer_idx=layer_idx)
        inner = int(attributes.as_float(_NAME, "expand", expand) * d_model)
        check_sizes(_NAME, d_ssm or 1, **{"expand * d_model": inner})
        scanned = d_ssm or inner
        check_divides(_NAME, "headdim", headdim, "d_ssm" if d_ssm else "expand * d_model", scanned)
        heads = scanned // headdim
        check_divides(_NAME, "ngroups", ngroups, "the number of heads", heads)
        parts.check_width(_NAME, "d_conv", d_conv)
        parts.check_dt_range(_NAME, dt_min, dt_max)
        rates = _as_range("A_init_range", A_init_range)
        if not 0 < rates[0] <= rates[1] < math.inf:
            raise ValueError(f"{_NAME}: A_init_range must be finite and above 0, but is {rates}")
        if conv_init is not None and not attributes.as_float(_NAME, "conv_init", conv_init) > 0:
            raise ValueError(f"{_NAME}: conv_init must be above 0, but is {conv_init}")
        if process_group is not None:
            raise attributes.wrong_type(_NAME, "process_group", "None", process_group)
        eps, factory = as_eps(_NAME, norm_eps), self._kit.factory(_NAME, device, dtype)
        self.d_model, self.d_state, self.headdim, self.ngroups = d_model, d_state, headdim, ngroups
        self.d_conv, self.d_inner, self.d_ssm, self.nheads = d_conv, inner, scanned, heads
        self.D_has_hdim, self.rmsnorm = D_has_hdim, rmsnorm
        self.dt_limit = _as_range("dt_limit", dt_limit)
        self.chunk_size, self.layer_idx = chunk_size, layer_idx
        channels, mlp = scanned + 2 * ngroups * d_state, inner - scanned
        self._widths = [*[mlp] * (2 if mlp else 0), scanned, channels, heads]
        self._bypasses_scan = bool(bias or mlp)  # so that the scan's zeros do not make y 0

        self.in_proj = parts.linear(factory, d_model, sum(self._widths), bias)
        offsets = Uniform((channels,), d_conv**-0.5) if conv_bias else None
        self.conv1d = self._conv_type(channels, d_conv, offsets, factory, conv_init)
        factory.add(self, dt_bias=parts.dt_bias(heads, dt_min, dt_max, dt_init_floor))
        factory.add(self, A_log=parts.log_rates(heads, *rates))
        factory.add(self, D=Constant((scanned if D_has_hdim else heads,), 1.0))
        if rmsnorm:
            size, first = scanned // ngroups, bool(norm_before_gate)
            self.norm = self._gated_norm_type(scanned, eps, "silu", factory, size, first)
        self.out_proj = parts.linear(factory, inner, d_model, bias)
        self._mark_no_weight_decay()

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
        """Returns the output, and the states of the convolution and the scan for the next call.

        u is `[batch_size, seq_len, d_model]`. The arguments from `cu_seqlens` on are those of
        the scans, and snapshots come as one more result.
        """
        kit = self._kit
        check_tokens(kit, _NAME, "u", u, self.d_model)
        options = cu_seqlens, mask, state_indices, has_initial_state, save_indices, snapshot_every
        batch = serving.batch_of(kit, _NAME, u, *options, sequence_group)
        window, memory = parts.states_of(_NAME, state)
        pieces = kit.split(self.in_proj(serving.without_padding(kit, u, batch)), self._widths)
        z, xbc, dt = pieces[-3], pieces[-2], pieces[-1]
        conv = self.conv1d(xbc, window, batch)
        x, B, C = kit.split(conv[0], [self.d_ssm, *[self.ngroups * self.d_state] * 2])
        groups, heads = [self.ngroups, self.d_state], [self.nheads, self.headdim]
        x, B, C = kit.split_heads(x, heads), kit.split_heads(B, groups), kit.split_heads(C, groups)
        tensors = x, dt, -kit.upcast(self.A_log).exp(), B, C
        others = {
            "D": self.D.reshape(heads) if self.D_has_hdim else self.D,
            "z": None if self.rmsnorm else kit.split_heads(z, heads),
            "dt_bias": self.dt_bias,
            "dt_softplus": True,
            "dt_limit": self.dt_limit,
        }
        scan = serving.run(kit, "fused_mamba2_scan", tensors, others, memory, batch)
        y = self.norm(scan[0].flatten(2), z) if self.rmsnorm else scan[0].flatten(2)
        if self.d_ssm < self.d_inner:
            y = kit.concat([kit.cast_like(kit.ops.silu(pieces[0]) * pieces[1], y), y])
        y = self.out_proj(y)
        if self._bypasses_scan:
            y = serving.without_skipped(kit, y, batch)
        return y, *serving.paired(conv, scan)

    def make_pool(self: Any, rows: int, dtype: Any = None) -> parts.State:
        """A state of zeros with this many rows, for `state_indices`. `dtype` is for the scan's."""
        pools = serving.Pools(self, _NAME, rows, dtype)
        window = pools.of_tokens(self.conv1d.channels, self.d_conv - 1)
        return window, pools.of_states(self.nheads, self.headdim, self.d_state)

    def extra_repr(self) -> str:
        sizes = f"d_state={self.d_state}, headdim={self.headdim}, ngroups={self.ngroups}"
        return f"{self.d_model}, {sizes}, d_ssm={self.d_ssm}, dt_limit={self.dt_limit}"
