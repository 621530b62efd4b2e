"""Gives Triton peers their best configurations, without hours of compiling in one process.

Each kernel is tuned for each call's own shapes, over all its configurations of at most 8 warps. The
winners are kept in triton_configs.json, by GPU and versions. Delete an entry to tune again.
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


def _compile_share(family: str, share: int, shares: int) -> None:
    """Walks through the family's `warm_up()`, and compiles its kernels instead of running them."""
    from triton.runtime.autotuner import Autotuner

    firsts: dict[Any, int] = {}

    def compile_only(tuner: Any, *arguments: Any, **options: Any) -> None:
        # A kernel that comes again finds each configuration in the same process.
        first = firsts.setdefault(tuner, sum(len(_candidates(each)) for each in firsts))
        for index, config in enumerate(_candidates(tuner), first):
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


def _run_with(
    configs: list[Any], original: Callable[..., Any], tuner: Any, *arguments: Any, **options: Any
) -> Any:
    from triton.testing import do_bench

    own, tuner.configs, tuner.cache, tuner.cache_results = tuner.configs, configs, {}, False
    tuner.do_bench = partial(do_bench, warmup=1, rep=5)
    try:
        return original(tuner, *arguments, **options)
    finally:
        tuner.configs, tuner.nargs = own, None  # a failed run leaves its tensors in `nargs`


def _saved() -> dict[str, dict[str, str]]:
    return json.loads(WINNERS.read_text()) if WINNERS.exists() else {}


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """For many shapes: a kernel takes a saved winner, or if that does not fit a frugal one."""
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.errors import OutOfResources

    original = Autotuner.run
    winners = [each for setting in _saved().values() for each in setting.items()]

    def run(tuner: Any, *arguments: Any, **options: Any) -> Any:
        name = _name_of(tuner, [*arguments, *options.values()])
        by_text = {str(config): config for config in tuner.configs}
        own = [
            (key, text)
            for key, text in winners
            if key.split()[0] == name.split()[0] and text in by_text
        ]
        # The same head size comes first.
        own.sort(key=lambda item: item[0].split()[-1] != name.split()[-1])
        frugal = sorted(_candidates(tuner), key=lambda c: (c.num_stages, abs(c.num_warps - 4)))
        for config in [*(by_text[text] for _, text in own[:1]), *frugal]:
            try:
                return _run_with([config], original, tuner, *arguments, **options)
            except OutOfResources as error:
                error.__traceback__ = None  # a cycle through it holds every caller's tensors
        raise NotImplementedError(f"{name} needs more shared memory than the GPU has")

    with mock.patch.object(Autotuner, "run", run):
        yield


@contextlib.contextmanager
def tuned(family: str, setting: str) -> Iterator[None]:
    """`family` is a module's name, and `setting` names the GPU and the versions."""
    from triton.runtime.autotuner import Autotuner

    saved = _saved()
    if setting not in saved:
        _fill_cache(family)
    winners, original = saved.setdefault(setting, {}), Autotuner.run

    def run(tuner: Any, *arguments: Any, **options: Any) -> Any:
        name = _name_of(tuner, [*arguments, *options.values()])
        known = [config for config in tuner.configs if str(config) == winners.get(name)]
        result = _run_with(known[:1] or _candidates(tuner), original, tuner, *arguments, **options)
        winners[name] = str(tuner.best_config)
        return result

    try:
        with mock.patch.object(Autotuner, "run", run):
            yield
    finally:
        if winners:
            WINNERS.write_text(json.dumps(saved, indent=1, sort_keys=True) + "\n")
