"""An adapter's source, and its compile against the installed framework."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .._version import __version__
from . import cache

_PACKAGE = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Adapter:
    framework: str
    version: str
    supported: str  # the versions, for an error
    sources: Path  # the folder that includes start from
    arguments: tuple[str, ...]  # for the compiler, with the source files
    build: tuple[object, ...] = ()  # whatever tells two builds of one version apart

    def cached(self) -> Path | None:
        return cache.find(self.file_name())

    def path(self) -> Path:
        """The compiled library."""
        return cache.find_or_build(self.file_name(), self._compile)

    def file_name(self) -> str:
        """It differs for each build of the framework and of SeqFuse."""
        digest = hashlib.sha256(repr([__version__, *self.build, *self._arguments()]).encode())
        for path in sorted(self.sources.rglob("*")):
            if path.is_file():
                digest.update(path.read_bytes())
        return f"seqfuse_{self.framework.lower()}_{self.version}_{digest.hexdigest()[:16]}.so"

    def _arguments(self) -> list[str]:
        return [
            *("-std=c++17", f"-I{self.sources}", *self.arguments),
            *("-O2", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-s"),
            *(f"-L{_PACKAGE}", "-lseqfuse", "-Xlinker", "-rpath", "-Xlinker", str(_PACKAGE)),
        ]

    def _compile(self, output: Path) -> None:
        compiler = shlex.split(os.environ.get("CXX") or "g++")
        if not compiler or not shutil.which(compiler[0]):
            raise RuntimeError(
                f"SeqFuse compiles its {self.framework} adapter once, and cannot find "
                f"{shlex.join(compiler)}. Install g++ (`apt install g++` or "
                "`dnf install gcc-c++`), or name a C++17 compiler in CXX"
            )
        target = f"{self.framework} {self.version}"
        notice = f"SeqFuse: compiling the adapter for {target} (first use only)"
        print(notice, file=sys.stderr, flush=True)
        command = [*compiler, *self._arguments(), "-o", str(output)]
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if result.returncode:
            raise RuntimeError(
                f"SeqFuse could not compile its adapter for {target}; it supports "
                f"{self.supported}.\n{shlex.join(command)}\n{result.stderr[-4000:]}"
            )
