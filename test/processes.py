"""Runs Python in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def start(*arguments, python=sys.executable, cwd=ROOT, **environment):
    """A variable that is set to None is removed from the environment."""
    merged = {**os.environ, **environment}
    return subprocess.Popen(
        [str(python), *map(str, arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, fails=False):
    """The standard output and the standard error, once it has ended as expected."""
    output, errors = process.communicate(timeout=1200)
    assert bool(process.returncode) == fails, output + errors
    return output, errors


def run(*arguments, fails=False, **options):
    return finish(start(*arguments, **options), fails)
