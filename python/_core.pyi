from collections.abc import Callable, Sequence
from typing import Any

_Meta = tuple[Sequence[int], str]  # a shape and a dtype's name

class Op:
    """Inputs and attributes come in the YAML's order. None is an absent tensor, or a default."""

    @property
    def name(self) -> str: ...
    @property
    def public_name(self) -> str: ...
    def run(
        self,
        capsules: Sequence[object],
        attrs: Sequence[object],
        allocate: Callable[[tuple[int, ...], str], tuple[Any, int]],
        stream: int,
        threads: int,
        /,
    ) -> tuple[Any, ...]:
        """Runs on DLPack capsules. `allocate(shape, dtype)` returns a tensor and its address."""

    def infer_meta(
        self, inputs: Sequence[_Meta | None], attrs: Sequence[object], /
    ) -> list[_Meta | None]:
        """A size of -1 is unknown. Symbolic sizes are numbered from -2 downwards."""

def find_op(name: str, /) -> Op: ...
def all_ops() -> list[Op]: ...
def set_batch_invariant(enabled: bool, /) -> bool: ...
def last_scan_path() -> str | None: ...
def describe_build() -> str: ...
def describe_devices() -> list[str]: ...
def set_library_folders(folders: Sequence[str], /) -> None: ...
def rnn_runs_persistently(
    device: int, lstm: bool, batch: int, hidden: int, dtype: str, precision: str, /
) -> bool: ...
