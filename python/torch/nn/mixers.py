"""The RWKV-7 and Mamba-3 layers in PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from ..._layers import mamba3, rwkv7
from ..._layers.toolkit import Start, Toolkit, Uniform
from .. import _host, functional


def _parameter(start: Start) -> torch.nn.Parameter:
    if isinstance(start, Uniform):
        return torch.nn.Parameter(torch.empty(start.shape).uniform_(-start.bound, start.bound))
    return torch.nn.Parameter(torch.tensor(start, dtype=torch.get_default_dtype()))


def _linear(start: Start) -> torch.nn.Linear:
    linear = torch.nn.Linear(start.shape[1], start.shape[0], bias=False, device="meta")
    linear.weight = _parameter(start)
    return linear


class _Holder(torch.nn.Module):
    def __init__(self, **starts: Start) -> None:
        super().__init__()
        for name, start in starts.items():
            self.register_parameter(name, _parameter(start))


_KIT = Toolkit(
    functional,
    torch.nn.functional,
    _host.is_tensor,
    _parameter,
    _linear,
    _Holder,
    _host.widened,
    lambda x, model: x.to(model.dtype),
    lambda x, widths: x.split(widths, -1),
    lambda x: x.mT,
)


class RWKV7TimeMix(rwkv7.TimeMix, torch.nn.Module):
    __doc__ = rwkv7.TimeMix.__doc__
    _kit = _KIT

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        state, prefix, *rest = arguments
        unused = [f"{prefix}v{index}" for index in range(3) if self.layer_id == 0]
        used = {key: value for key, value in state.items() if key not in unused}
        super()._load_from_state_dict(used, prefix, *rest, **options)


class RWKV7ChannelMix(rwkv7.ChannelMix, torch.nn.Module):
    __doc__ = rwkv7.ChannelMix.__doc__
    _kit = _KIT


class Mamba3(mamba3.Block, torch.nn.Module):
    __doc__ = mamba3.Block.__doc__
    _kit = _KIT
