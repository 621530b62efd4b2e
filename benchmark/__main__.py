"""python -m benchmark [--family NAME] [--row TEXT] [--output FOLDER]"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import importlib.metadata
import json
import multiprocessing
import pkgutil
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from . import families, measure, report, triton_tuning
from .row import Figures, Row


def _versions(packages: list[str]) -> dict[str, str]:
    versions = {"CUDA": str(torch.version.cuda)}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _record_all(rows: list[Row | Figures], rate: float) -> tuple[list[report.Record], list[str]]:
    """The records of the rows that ran, and the names of those that failed."""
    records, failed = [], []
    for row in rows:
        label = f"{row.table}: {row.name}"
        print(label, file=sys.stderr, flush=True)
        try:
            records.append(row.record() if isinstance(row, Figures) else measure.measure(row, rate))
            print("   ", records[-1].get("us") or records[-1]["cells"], file=sys.stderr, flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(label)
        gc.collect()  # so that no row's tensors crowd out the next one's
    return records, failed


def run_family(name: str, wanted: str, output: Path | None) -> tuple[int, list[str]]:
    """Returns the number of rows, and those that failed. It saves nothing if one did."""
    family = importlib.import_module(f"{families.__name__}.{name}")
    rows = [row for row in family.rows() if wanted in f"{row.table}: {row.name}"]
    if not rows:
        return 0, []
    gpu, versions = torch.cuda.get_device_name(), _versions(family.PACKAGES)
    rate, setting = measure.copy_rate(), ", ".join([gpu, *map(" ".join, versions.items())])
    is_tuned = hasattr(family, "warm_up")
    with triton_tuning.tuned(family.__name__, setting) if is_tuned else triton_tuning.borrowed():
        records, failed = _record_all(rows, rate)
    result = {
        "title": family.TITLE,
        "machine": gpu,
        "versions": versions,
        "copy_tb_per_s": round(rate / 1e6, 3),
        "rows": records,
    }
    print(report.markdown(result))
    missing = {k: v for record in records for k, v in record.get("missing", {}).items()}
    for peer, reason in missing.items():
        print(f"{peer} is missing: {reason}")
    if output and not failed:
        output.mkdir(parents=True, exist_ok=True)
        (output / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
    return len(rows), failed


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmark", description="Time SeqFuse's ops.")
    parser.add_argument("--family", choices=names, help="run only this family")
    parser.add_argument("--row", default="", help="run only rows with this in their table or name")
    parser.add_argument(
        "--output",
        type=Path,
        help="the folder for the JSON files; by default benchmark/results, unless --row is given",
    )
    arguments = parser.parse_args()
    output = arguments.output or (None if arguments.row else report.RESULTS)
    if not torch.cuda.device_count():  # which, unlike `is_available`, leaves CUDA fit for a fork
        sys.exit("error: the benchmark needs a CUDA GPU, and PyTorch finds none")

    count, failed = 0, []
    for name in [arguments.family] if arguments.family else names:
        # Compilers and graphs keep GPU memory, so each family has a process of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            rows, failures = process.submit(run_family, name, arguments.row, output).result()
        count += rows
        failed += failures
    if failed:
        sys.exit(
            "\n  ".join(["error: these rows failed, so their families are not saved:", *failed])
        )
    if not count:
        sys.exit(f"error: no row has '{arguments.row}' in its table or name")


if __name__ == "__main__":
    main()
