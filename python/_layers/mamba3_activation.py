"""The activation of Mamba-3's A, which a checkpoint's keys and shapes do not tell."""

from __future__ import annotations

from .._runtime import attributes

NAMES = ("softplus", "heavy_tail")
INDEX_KEY = "A_activation_index"  # a checkpoint's tensor of one index into NAMES, if it has one
FRESH = "softplus"


def checked(name: object) -> str:
    name = attributes.as_str("Mamba3", "A_activation", name)
    if name not in NAMES:
        raise ValueError(
            f'Mamba3: A_activation must be "softplus" or "heavy_tail", but is {name!r}'
        )
    return name


def of_index(values: list[float], prefix: str) -> str:
    """The name that the tensor at INDEX_KEY stands for."""
    if values not in ([0], [1]):
        wanted = "[0] for softplus or [1] for heavy_tail"
        raise ValueError(
            f"Mamba3: the checkpoint's {prefix}{INDEX_KEY} must be {wanted}, but is {values}"
        )
    return NAMES[int(values[0])]


def unknown(cause: str) -> ValueError:
    return ValueError(
        f"Mamba3: {cause}, and the layer does not state it. Build the layer with "
        'A_activation="softplus" for weights from SeqFuse 0.1 or from mamba_ssm before June 2026, '
        'or with A_activation="heavy_tail" (1 + x for x >= 0, else 1 / (1 - x)) for weights from '
        "a later mamba_ssm. Both kinds have the same keys and shapes"
    )


def agreed(stated: str | None, recorded: str | None, prefix: str) -> str:
    """The activation of a layer that loads weights, from its own word and the checkpoint's."""
    name = stated if recorded is None else checked(recorded)
    if name is None:
        raise unknown(f"the checkpoint does not record {prefix}A_activation")
    if stated not in (None, name):
        problem = f'the layer states A_activation="{stated}", but the checkpoint records'
        raise ValueError(f'Mamba3: {problem} {prefix}A_activation="{name}"')
    return name
