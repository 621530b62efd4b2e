"""Chooses the hosts, hands each op test its runners, and sums up what was skipped."""

import collections
import os

import pytest

os.environ["SEQFUSE_POISON"] = "1"  # outputs and workspaces start as NaN
# PyTorch's caches of graphs would outlive a change to an op's shapes.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

import runners


def pytest_addoption(parser):
    parser.addoption(
        "--host",
        action="append",
        choices=list(runners.MODES),
        help="test only this framework, and import no other; may be repeated",
    )


def pytest_configure(config):
    runners.chosen_hosts = config.getoption("host") or list(runners.MODES)
    config.addinivalue_line("markers", "runners(hosts, modes, devices): limits `runner`")
    config.addinivalue_line("markers", "slow: builds the package or runs a whole model")


def pytest_generate_tests(metafunc):
    """`runner` is every host, mode and device; `eager` is every host and device."""
    marker = metafunc.definition.get_closest_marker("runners")
    limits = marker.kwargs if marker else {}
    for fixture, modes in (("runner", {}), ("eager", {"modes": ["eager"]})):
        if fixture in metafunc.fixturenames:
            chosen = runners.combinations(**{**limits, **modes})
            metafunc.parametrize(fixture, chosen, ids="-".join, indirect=True)


@pytest.fixture
def runner(request):
    return runners.make(*request.param)


@pytest.fixture
def eager(request):
    return runners.make(*request.param)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(r.longrepr[2].removeprefix("Skipped: ") for r in skipped)
    if reasons:
        terminalreporter.section("skipped, and so not tested")
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:6} {reason}")
