"""A runner calls an op in one host, mode and device, with NumPy arrays in and out."""

import importlib
import importlib.util
import os

import pytest

MODES = {
    "paddle": [
        "eager",
        "to_static",
        "sot",
        "static",
        "inference",
        "autocast",
        "recompute",
        "side_stream",
        "cuda_graph",
        "fallback",
    ],
    "torch": ["eager", "autocast", "compile", "opcheck", "side_stream", "cuda_graph", "fallback"],
    "jax": ["eager", "jit", "fallback"],
    "keras": [],
}
# These run only where a test names them.
FURTHER_MODES = {"jax": ["checkpoint", "vmap", "scan", "shard_map"], "keras": ["direct", "saved"]}

kernels_only = pytest.mark.runners(modes=["eager"])  # for tests of how the kernels work
# For tests of layers, of updates in place, or of what the kernels leave out.
kernels_in_paddle_and_torch = pytest.mark.runners(hosts=["paddle", "torch"], modes=["eager"])
GPU_ONLY_MODES = ["side_stream", "cuda_graph"]
# These trace or compile each case anew, or loop over its tokens. `--quick` gives them less.
SLOWEST = [
    ("paddle", "sot", "cpu"),
    ("paddle", "fallback", "cpu"),
    ("torch", "compile", "cpu"),
    ("torch", "opcheck", "cpu"),
    ("jax", "fallback", "cpu"),
]

chosen_hosts = list(MODES)


def combinations(hosts=MODES, modes=None, devices=("cpu", "gpu")):
    return [
        (host, mode, device)
        for host in hosts
        for mode in MODES[host] + FURTHER_MODES.get(host, [])
        for device in devices
        if mode in (MODES[host] if modes is None else modes)
        if mode not in (["fallback"] if device == "gpu" else GPU_ONLY_MODES)
    ]


def require_host(host):
    """Imports a framework, or skips the test or the module."""
    if host not in chosen_hosts:
        pytest.skip(f"{host} is left out by --host", allow_module_level=True)
    if not importlib.util.find_spec(host):
        pytest.skip(f"{host} is not installed", allow_module_level=True)
    return importlib.import_module(host)


def make(host, mode, device):
    require_host(host)
    module = importlib.import_module(f".{host}_runner", __name__)
    if device == "gpu" and (reason := module.missing_gpu()):
        if os.environ.get("SEQFUSE_REQUIRE_GPU", "0") not in ("", "0"):
            pytest.fail(f"SEQFUSE_REQUIRE_GPU is set, but {reason}", pytrace=False)
        pytest.skip(reason)
    return module.Runner(mode, device)
