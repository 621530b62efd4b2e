"""The whole models' training steps from a CUDA graph, which leaves out the host's time.

An eager step has more launches than the GPU's queue holds, so a slow host holds it back.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..row import Figures
from . import models

TITLE = "Whole models without the host's time"
PACKAGES = models.PACKAGES


def rows() -> Iterator[Figures]:
    for name, setting in models.MODELS.items():
        yield Figures(
            "Training from a CUDA graph", name, partial(models.cells, *setting, graph=True)
        )
