"""Runs Python in a fresh process."""

import os
import signal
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


def finish(process, fails=False, timeout=1200):
    """The standard output and the standard error, once it has ended as expected."""
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    assert bool(process.returncode) == fails, output + errors
    return output, errors


def run(*arguments, fails=False, timeout=1200, **options):
    return finish(start(*arguments, **options), fails, timeout)
