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
    """Walks through the family's `rehearse()`, and compiles its kernels instead of running them."""
    from triton.runtime.autotuner import Autotuner

    firsts: dict[Any, int] = {}

    def compile_only(tuner: Any, *arguments: Any, **options: Any) -> None:
        # A kernel that comes again finds each configuration in the same process.
        first = firsts.setdefault(tuner, sum(len(_candidates(each)) for each in firsts))
        for index, config in enumerate(_candidates(tuner), first):
            if index % shares == share:
                with contextlib.suppress(Exception):  # the tuner passes over these too
                    tuner.fn.run(*arguments, **{**options, **config.all_kwargs(), "warmup": True})

    with mock.patch.object(Autotuner, "run", compile_only), contextlib.suppress(ImportError):
        importlib.import_module(family).rehearse()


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


def _run_tuned(
    original: Callable[..., Any],
    winners: dict[str, str],
    tuner: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    from triton.testing import do_bench

    name, configs = _name_of(tuner, [*arguments, *options.values()]), tuner.configs
    known = [config for config in configs if str(config) == winners.get(name)]
    tuner.configs, tuner.cache, tuner.cache_results = known[:1] or _candidates(tuner), {}, False
    tuner.do_bench = partial(do_bench, warmup=1, rep=5)
    try:
        result = original(tuner, *arguments, **options)
    finally:
        tuner.configs = configs
    winners[name] = str(tuner.best_config)
    return result


@contextlib.contextmanager
def tuned(family: str, setting: str) -> Iterator[None]:
    """`family` is a module's name, and `setting` names the GPU and the versions."""
    if not hasattr(importlib.import_module(family), "rehearse"):
        yield
        return
    from triton.runtime.autotuner import Autotuner

    saved = json.loads(WINNERS.read_text()) if WINNERS.exists() else {}
    if setting not in saved:
        _fill_cache(family)
    winners, original = saved.setdefault(setting, {}), Autotuner.run

    def run(tuner: Any, *arguments: Any, **options: Any) -> Any:
        return _run_tuned(original, winners, tuner, *arguments, **options)

    try:
        with mock.patch.object(Autotuner, "run", run):
            yield
    finally:
        if winners:
            WINNERS.write_text(json.dumps(saved, indent=1, sort_keys=True) + "\n")
