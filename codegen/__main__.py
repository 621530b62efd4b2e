"""python -m codegen OUTPUT_FOLDER"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from . import emit
from .entry import YamlError
from .parse import read_ops

ROOT = Path(__file__).resolve().parent.parent


def generate(yaml_folder: Path) -> dict[str, str]:
    """The text of every generated file, by its path in the output folder."""
    return emit.all_files(read_ops(yaml_folder))


def write(files: dict[str, str], folder: Path) -> None:
    """Leaves unchanged files alone, so that they are not compiled again, and drops stale ones."""
    manifest = folder / "generated-files.txt"
    for name in manifest.read_text().splitlines() if manifest.exists() else ():
        if name not in files:
            (folder / name).unlink(missing_ok=True)
    for name, text in {**files, manifest.name: "\n".join(files)}.items():
        path = folder / name
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate SeqFuse's bindings from the YAML.")
    parser.add_argument("output", type=Path, help="the folder to write into")
    parser.add_argument("--yaml", type=Path, default=ROOT / "yaml", help="the folder to read")
    arguments = parser.parse_args()
    try:
        write(generate(arguments.yaml), arguments.output)
    except YamlError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
