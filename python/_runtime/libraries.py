"""Finds the BLAS libraries that pip has installed, without loading them."""

from __future__ import annotations

import importlib.util
import os

_FOLDERS = {"scipy_openblas32": ["lib"], "nvidia": ["cu13/lib", "cublas/lib"]}


def library_folders() -> list[str]:
    folders = []
    for package, inside in _FOLDERS.items():
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            folders += [os.path.join(root, folder) for folder in inside]
    return folders
