"""Chooses the hosts, hands each op test its runners, and sums up what was skipped."""

import collections
import contextlib
import gc
import os

import pytest

os.environ.setdefault("KERAS_BACKEND", "torch")
os.environ.update(JAX_ENABLE_X64="1", JAX_NUM_CPU_DEVICES="4")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling is most of JAX's time here
os.environ["SEQFUSE_POISON"] = "1"  # outputs and workspaces start as NaN
# PyTorch's caches of graphs would outlive a change to an op's shapes.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

import runners

import seqfuse

_JAX = ("jax", "eager", "cpu")  # which compiles each shape
_LEFT_OUT = {  # by --quick
    "test_random_cases": runners.SLOWEST,
    "test_frozen_inputs": runners.SLOWEST,
    "test_results_repeat_bit_for_bit": [_JAX],
}


def pytest_addoption(parser):
    parser.addoption(
        "--host",
        action="append",
        choices=list(runners.MODES),
        help="test only this framework, and import no other; may be repeated",
    )
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out the tests marked `thorough`, and most dtypes in the CPU's slowest modes",
    )


def pytest_configure(config):
    # The workers' idle threads would hold each other up. They must start with these, since a plugin
    # may load NumPy's BLAS before this file.
    if config.getoption("numprocesses", None):
        os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive", SEQFUSE_NUM_THREADS="2")
    runners.chosen_hosts = config.getoption("host") or list(runners.MODES)
    config.addinivalue_line("markers", "runners(hosts, modes, devices): limits `runner`")
    config.addinivalue_line("markers", "slow: builds the package or runs a whole model")
    config.addinivalue_line("markers", "thorough(mode): left out by --quick, in that mode or all")
    config.addinivalue_line("markers", "brief: an op's tests, of which --quick keeps fewer")


def pytest_generate_tests(metafunc):
    """`runner` is every host, mode and device. `eager` is plain calls, and PyTorch's fallback."""
    markers = reversed(list(metafunc.definition.iter_markers("runners")))
    limits = {key: value for marker in markers for key, value in marker.kwargs.items()}
    for fixture in {"runner", "eager"} & set(metafunc.fixturenames):
        chosen = runners.combinations(**limits)
        if fixture == "eager" and "modes" not in limits:
            chosen = [
                each for each in chosen if each[1] == "eager" or each[:2] == ("torch", "fallback")
            ]
        metafunc.parametrize(fixture, chosen, ids="-".join, indirect=True)


def is_beyond_brief(name, chosen, dtype):
    """Most tests keep every dtype in PyTorch's eager calls, and float32 in the other modes."""
    if chosen[:2] == ("jax", "fallback"):  # which compiles each of its many small ops
        return True
    if name == "test_random_cases":
        return chosen[0] != "torch" or dtype != "float32"
    return chosen[:2] != ("torch", "eager") and dtype not in (None, "float32")


def is_thorough(item):
    """The slowest modes keep an op's listed cases in bfloat16."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    chosen = params.get("runner") or params.get("eager")
    if marker := item.get_closest_marker("thorough"):
        return "mode" not in marker.kwargs or marker.kwargs["mode"] == chosen[1]
    if chosen in _LEFT_OUT.get(item.originalname, ()):
        return True
    if item.get_closest_marker("brief") and chosen and chosen[2] == "cpu":
        return is_beyond_brief(item.originalname, chosen, params.get("dtype"))
    slowest = {"test_case": runners.SLOWEST, "test_random_cases": [_JAX]}
    return chosen in slowest.get(item.originalname, ()) and params["dtype"] != "bfloat16"


def pytest_collection_modifyitems(config, items):
    # A slow test at the end would leave the other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if is_thorough(item)])
        items[:] = [item for item in items if not is_thorough(item)]


def pytest_runtest_call():
    """Spares the collector the frameworks' many objects. Paddle's tracer runs it for each frame."""
    gc.collect()
    gc.freeze()


@contextlib.contextmanager
def running(host, mode, device):
    with seqfuse.force_fallback(mode == "fallback"):
        yield runners.make(host, mode, device)


@pytest.fixture
def runner(request):
    with running(*request.param) as made:
        yield made


@pytest.fixture
def eager(request):
    with running(*request.param) as made:
        yield made


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(r.longrepr[2].removeprefix("Skipped: ") for r in skipped)
    if reasons:
        terminalreporter.section("skipped, and so not tested")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:6} {reason}")
