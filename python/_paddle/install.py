"""seqfuse.install()"""

from __future__ import annotations

import sys

import paddle.incubate.nn.functional as theirs

from ..incubate.nn import functional as ours


def install_functions() -> None:
    for name in ours.__all__:
        function = getattr(ours, name)
        setattr(theirs, name, function)
        if name not in theirs.__all__:
            theirs.__all__.append(name)
        # Paddle defines a function in a submodule of the same name, which some programs import.
        if submodule := sys.modules.get(f"{theirs.__name__}.{name}"):
            setattr(submodule, name, function)
