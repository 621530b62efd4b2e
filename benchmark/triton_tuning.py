"""Gives Triton peers their best configurations, without hours of compiling in one process.

Each kernel is tuned for each call's own shapes, over all its configurations of at most 8 warps. The
winners are kept in triton_configs.json, by GPU and versions. Delete an entry to tune again.
In a family that sets TRIES_WINNERS, a kernel with winners from other rows tries only those.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

WINNERS = Path(__file__).with_name("triton_configs.json")
_MOST_WARPS = 8


def _candidates(tuner: Any) -> list[Any]:
    return [each for each in tuner.configs if each.num_warps <= _MOST_WARPS] or list(tuner.configs)


def _saved() -> dict[str, dict[str, str]]:
    return json.loads(WINNERS.read_text()) if WINNERS.exists() else {}


def _winners_of(tuner: Any) -> list[tuple[str, Any]]:
    """The kernel's saved calls, by name, and their configurations."""
    by_text = {str(config): config for config in tuner.configs}
    return [
        (name, by_text[text])
        for setting in _saved().values()
        for name, text in setting.items()
        if name.split()[0] == tuner.base_fn.__name__ and text in by_text
    ]


def _candidates_in(family: str, tuner: Any) -> list[Any]:
    if not getattr(importlib.import_module(family), "TRIES_WINNERS", False):
        return _candidates(tuner)
    return list(dict.fromkeys(config for _, config in _winners_of(tuner))) or _candidates(tuner)


def _compile_share(family: str, share: int, shares: int) -> None:
    """Walks through the family's `warm_up()`, and compiles its kernels instead of running them."""
    from triton.runtime.autotuner import Autotuner

    numbered: dict[Any, list[tuple[int, Any]]] = {}

    def compile_only(tuner: Any, *arguments: Any, **options: Any) -> None:
        # A kernel that comes again finds each configuration in the same process.
        if tuner not in numbered:
            first = sum(map(len, numbered.values()))
            numbered[tuner] = list(enumerate(_candidates_in(family, tuner), first))
        for index, config in numbered[tuner]:
            tuner.best_config = config  # mamba_ssm reads it after a call
            if index % shares == share:
                with contextlib.suppress(Exception):  # the tuner passes over these too
                    tuner.fn.run(*arguments, **{**options, **config.all_kwargs(), "warmup": True})

    with mock.patch.object(Autotuner, "run", compile_only), contextlib.suppress(ImportError):
        importlib.import_module(family).warm_up()


def _fill_cache(family: str) -> None:
    shares = min(len(os.sched_getaffinity(0)), 16)
    context = multiprocessing.get_context("spawn")
    workers = [
        context.Process(target=_compile_share, args=(family, i, shares)) for i in range(shares)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def _name_of(tuner: Any, values: list[Any]) -> str:
    """The kernel, the number of its tensors, and the shape of the largest."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    largest = max(tensors, key=torch.Tensor.numel)
    return f"{tuner.base_fn.__name__} {len(tensors)} {list(largest.shape)}"


@contextlib.contextmanager
def _choosing(choose: Callable[[Any, str, Callable[[list[Any]], Any]], Any]) -> Iterator[None]:
    """`choose(tuner, name, run)` makes a kernel's first call for each shape, with `run(configs)`.

    Later calls repeat its choice, so that an eager peer's host does not pay for the search.
    """
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.errors import OutOfResources
    from triton.testing import do_bench

    original, briefly = Autotuner.run, partial(do_bench, warmup=1, rep=5)
    chosen: dict[tuple[Any, str], Any] = {}

    def patched(tuner: Any, *arguments: Any, **options: Any) -> Any:
        name = _name_of(tuner, [*arguments, *options.values()])

        def run(configs: list[Any]) -> Any:
            own, tuner.configs, tuner.cache = tuner.configs, configs, {}
            tuner.cache_results, tuner.do_bench = False, briefly
            try:
                result = original(tuner, *arguments, **options)
            finally:
                tuner.configs, tuner.nargs = own, None  # a failed run leaves its tensors there
            chosen[tuner, name] = tuner.best_config
            return result

        if (tuner, name) in chosen:
            with contextlib.suppress(OutOfResources):  # as with the same shapes in a wider dtype
                return run([chosen[tuner, name]])
        return choose(tuner, name, run)

    with mock.patch.object(Autotuner, "run", patched):
        yield


def borrowed() -> contextlib.AbstractContextManager[None]:
    """For many shapes: a kernel takes a saved winner, or if that does not fit a frugal one."""
    from triton.runtime.errors import OutOfResources

    def choose(tuner: Any, name: str, run: Callable[[list[Any]], Any]) -> Any:
        # The same head size comes first.
        own = sorted(_winners_of(tuner), key=lambda item: item[0].split()[-1] != name.split()[-1])
        frugal = sorted(_candidates(tuner), key=lambda c: (c.num_stages, abs(c.num_warps - 4)))
        for config in [*(config for _, config in own[:1]), *frugal]:
            try:
                return run([config])
            except OutOfResources as error:
                error.__traceback__ = None  # a cycle through it holds every caller's tensors
        raise NotImplementedError(f"{name} needs more shared memory than the GPU has")

    return _choosing(choose)


@contextlib.contextmanager
def tuned(family: str, setting: str) -> Iterator[None]:
    """`family` is a module's name, and `setting` names the GPU and the versions."""
    saved = _saved()
    if setting not in saved:
        _fill_cache(family)
    winners = saved.setdefault(setting, {})

    def choose(tuner: Any, name: str, run: Callable[[list[Any]], Any]) -> Any:
        known = [config for config in tuner.configs if str(config) == winners.get(name)]
        result = run(known[:1] or _candidates_in(family, tuner))
        winners[name] = str(tuner.best_config)
        return result

    try:
        with _choosing(choose):
            yield
    finally:
        if winners:
            WINNERS.write_text(json.dumps(saved, indent=1, sort_keys=True) + "\n")
