"""Lets a subclass of a framework's layer pass for that layer."""

from __future__ import annotations


def original_of(cls: type) -> type | None:
    """The class that this very class stands in for. Its subclasses stand in for none."""
    return vars(cls).get("_stands_in_for")


class StandIn(type):
    """The metaclass of a layer that equals, and hashes as, the class in its `_stands_in_for`.

    Quantisers, counters and many models' initialisation look a layer up by its exact type, as in
    `type(layer) == nn.LSTM` or `mapping[type(layer)]`. They would silently skip a plain subclass.
    """

    def __eq__(cls, other: object) -> bool:
        return cls is other or (other is not None and original_of(cls) is other)

    def __hash__(cls) -> int:
        return type.__hash__(original_of(cls) or cls)
