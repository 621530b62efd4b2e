"""Marks the parameters that the training scripts of `mamba_ssm` and its peers do not decay."""

from __future__ import annotations

from typing import Any


class MarksNoWeightDecay:
    _no_weight_decay_names: tuple[str, ...]
    _parameters: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._mark_no_weight_decay()

    def _mark_no_weight_decay(self) -> None:
        """A copy of a parameter has none of its attributes, so each new one is marked."""
        for name in self._no_weight_decay_names:
            if hasattr(self._parameters.get(name), "__dict__"):  # a static graph's value has none
                self._parameters[name]._no_weight_decay = True
