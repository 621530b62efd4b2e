"""RWKV-7 and Mamba-3 against the peers' own models, from a CUDA graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .. import models, peer_models
from ..row import OURS, Figures, speedup_cell
from . import models as family

TITLE = "Whole models against the peers' own"
PACKAGES = [*family.PACKAGES, "flash-linear-attention", "tilelang", "quack-kernels"]
TRIES_WINNERS = True

_Maker = Callable[[int], Any]  # from the number of blocks

# Each has SeqFuse's model, the number of blocks, and the peer's model on each back end of its
# chunked scan, which decoding does not use.
MODELS: dict[str, tuple[family.Maker, int, dict[str, _Maker]]] = {
    "RWKV-7 0.4B": (
        models.rwkv7_model,
        models.RWKV7_DEPTH,
        {"Peer": peer_models.Rwkv7, "Peer, TileLang": partial(peer_models.Rwkv7, tilelang=True)},
    ),
    "Mamba-3 0.4B": (models.mamba3_model, models.MAMBA3_DEPTH, {"Peer": peer_models.Mamba3}),
}
WORK = {"Training": (8, 2048), **family.DECODING}


def _compiled(make: _Maker, depth: int) -> Any:
    model = make(depth)
    for block in model.blocks:
        block.compile(dynamic=False)
    return model


def _cells(name: str, shape: tuple[int, int]) -> dict[str, str]:
    ours, depth, peers = MODELS[name]
    makers: dict[str, Callable[[], Any]] = {OURS: partial(ours, True, shape[1])}
    for peer, make in peers.items() if shape[1] > 1 else [("Peer", peers["Peer"])]:
        makers[peer] = partial(make, depth)
        makers[f"{peer}, compiled"] = partial(_compiled, make, depth)
    rates, peaks = {}, {}
    # Past the limit a block would silently run uncompiled.
    with torch._dynamo.config.patch(recompile_limit=4 * depth, fail_on_recompile_limit_hit=True):
        for contender, build in makers.items():
            with contextlib.suppress(ImportError):
                rates[contender], peaks[contender] = family.rate_and_peak(build, shape, graph=True)
    cells = {each: f"{rates[each]:,.0f}" if each in rates else "missing" for each in makers}
    if best := max(rates.keys() - {OURS}, key=rates.__getitem__, default=None):
        cells["Speed-up"] = speedup_cell(rates[OURS] / rates[best])
        cells["Peak GiB, ours / peer"] = f"{peaks[OURS]:.1f} / {peaks[best]:.1f}"
    return cells


def warm_up() -> None:
    for _, _, peers in MODELS.values():
        for shape in WORK.values():
            with contextlib.suppress(ImportError):
                family.run_of(partial(peers["Peer"], 2), (1, shape[1]))()


def rows() -> Iterator[Figures]:
    for work, shape in WORK.items():
        for name in MODELS:
            yield Figures(f"{work}, tokens per second", name, partial(_cells, name, shape))
