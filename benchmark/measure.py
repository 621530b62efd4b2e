"""Checks and times the contenders of a row."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .row import OURS, Row, Run

_FLUSH_BYTES = 256 << 20  # several times the L2 cache
_ROUNDS = 5
_SECONDS_PER_ROUND = 0.01
_CYCLES_PER_SECOND = 2e9


def _times(work: Callable[[], object], count: int, host_seconds: float) -> list[float]:
    """Microseconds on the GPU. It idles before each run, so that it never waits for Python."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events, held = [], torch.cuda.memory_allocated()
    for _ in range(count):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int((2 * host_seconds + 1e-4) * _CYCLES_PER_SECOND))
        flush.zero_()
        start.record()
        work()
        end.record()
        events.append((start, end))
        if torch.cuda.memory_allocated() > held + (1 << 30):  # a contender has left cycles behind
            gc.collect()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in events]


def median_times(
    works: Mapping[str, Callable[[], object]], rounds: int = _ROUNDS
) -> dict[str, float]:
    """The contenders take turns, so that a drifting clock rate affects them alike."""
    plans = {}
    for name, work in works.items():
        work()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        host_seconds = time.perf_counter() - start
        torch.cuda.synchronize()
        count = int(_SECONDS_PER_ROUND / (time.perf_counter() - start))
        plans[name] = min(max(count, 2), 30), host_seconds
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            samples[name] += _times(work, *plans[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def wall_times(
    works: Mapping[str, Callable[[], object]], rounds: int, calls: int
) -> dict[str, float]:
    """Median microseconds from an eager call until its results are there. They take turns."""
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _, name, _ in itertools.product(range(rounds), works, range(calls)):
        torch.cuda.synchronize()
        start = time.perf_counter()
        works[name]()
        torch.cuda.synchronize()
        samples[name].append(1e6 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in samples.items()}


def copy_of(traffic: int) -> Callable[[], object]:
    source = torch.randint(256, (traffic // 2,), dtype=torch.uint8, device="cuda")
    destination = torch.empty_like(source)
    return lambda: destination.copy_(source)


def copy_rate() -> float:
    """Bytes read and written per microsecond, by a large copy."""
    traffic = 4 << 30
    return traffic / median_times({"copy": copy_of(traffic)})["copy"]


def peak_bytes(run: Run) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def _relative(result: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The absolute error where the result is all zeros, as some gradients of a lone token are."""
    size = wanted.norm()
    return torch.div((result - wanted).norm(), torch.where(size > 0, size, 1))


def _difference(ours: list[torch.Tensor], run: Run) -> float:
    pairs = zip(ours, (result.detach().float() for result in run()), strict=True)
    return float(torch.stack([_relative(a, b) for a, b in pairs]).max())


def _errors(row: Row, runs: Mapping[str, Run]) -> dict[str, list[float]]:
    """Each contender's relative L2 error in each result."""
    if not row.exact:
        return {}
    torch.manual_seed(0)
    exact, part = row.exact[0](), row.exact[1]
    return {
        name: [
            float(f"{_relative(result[part], wanted):.2e}")
            for result, wanted in zip(run(), exact, strict=False)
        ]
        for name, run in runs.items()
    }


def measure(row: Row, bytes_per_microsecond: float) -> dict[str, Any]:
    """The row's record for the JSON file. Raises if our result is wrong."""
    runs, missing = {}, {}
    for name, contender in row.contenders.items():
        torch.manual_seed(0)
        try:
            run = contender()
            if row.peers_may_decline:
                run()
            runs[name] = run
        except (ImportError, NotImplementedError) as error:
            missing[name] = str(error)
    ours = [result.detach().float().clone() for result in runs[OURS]()]
    differences = {name: _difference(ours, run) for name, run in runs.items() if name != OURS}
    del ours
    errors = _errors(row, runs)
    # Where the exact result is known, a peer's own error does not count against us.
    checks = {"float64": float(torch.tensor(errors[OURS]).max())} if errors else differences
    for name, difference in checks.items():
        if not difference <= row.tolerance:
            each = f"; by result, {errors}" if errors else ""
            raise ArithmeticError(f"{row.name}: {difference:.1e} off from {name}{each}")

    times = median_times({**runs, "copy": copy_of(row.traffic)} if row.traffic else runs)
    return {
        "table": row.table,
        "name": row.name,
        "note": row.note,
        "limit_us": round(row.limit(bytes_per_microsecond), 2),
        "copy_us": round(times["copy"], 2) if row.traffic else None,
        "us": {name: round(times[name], 2) for name in runs},
        "peak_bytes": {name: peak_bytes(run) for name, run in runs.items()},
        "difference": {name: float(f"{value:.2e}") for name, value in differences.items()},
        "errors": errors,
        "missing": missing,
    }
