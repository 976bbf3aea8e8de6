"""Fixtures. A lab that cannot start fails its tests: nothing is skipped."""

import os
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import cache
from zlib import crc32

import pytest
from hypothesis import settings

from tests.fakes.sandbox import Sandbox
from tests.fakes.seams import marked_code
from tests.lab import parts
from tests.lab.cluster import Cluster
from tests.lab.lab import Lab
from tests.lab.tailnet import MANNERS
from tests.lab.world import SPARING_CPU, World

LONGEST = ("run_of_faults", "may_take_90_s", "for_a_minute", "after_a_minute", "test_operator.py", "test_prometheus")
LONG = ("test_failover.py", "test_install.py", "test_drain.py", "_20_s", "_30_s", "outage", "frozen", "lasting")
# In other tests tailscaled has one thread and collects less garbage, since two threads spin on cores that are full.
WITH_THE_USUAL_RUNTIME = ("variant", "soak", "image", "engine", "memory_matters")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=25)  # For make unit and make test.
settings.load_profile("seeded")
if marked_code.VARIABLE in os.environ:
    marked_code.install(os.environ[marked_code.VARIABLE])


@pytest.fixture(scope="session")
def world():
    parts.system_tools()
    with closing(World()) as world:
        yield world


@pytest.fixture(scope="session")
def get_cluster(world):
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(closing(Cluster(world))))


@pytest.fixture
def pod_env(request):
    is_usual = any(map(request.node.get_closest_marker, WITH_THE_USUAL_RUNTIME))
    return {} if is_usual else SPARING_CPU


@pytest.fixture
def lab(world, get_cluster, pod_env):
    # A plain node is not what is tested, and with nftables it starts no programs.
    node_env = SPARING_CPU | {"TS_DEBUG_FIREWALL_MODE": "nftables"}
    with closing(Lab(world, get_cluster, pod_env, node_env)) as lab:
        yield lab


@pytest.fixture
def sandbox():
    """Stand-ins in place of the lab."""
    with closing(Sandbox()) as sandbox:
        yield sandbox


@pytest.fixture(params=parts.VERSIONS)
def version(request):
    return request.param


@pytest.fixture(params=[(parts.OLD, "iptables"), (parts.NEW, "nftables")], ids="-".join)
def stack(request):
    """Each daemon and each backend once, for tests in which the two do not interact."""
    return request.param


@pytest.fixture(params=[*((each, "test") for each in parts.VERSIONS), (parts.NEW, "headscale")], ids="-".join)
def version_and_manner(request, lab):
    """Each daemon under the test server's own manner, and the image's under Headscale's. It gives the version."""
    version, lab.manner = request.param
    return version


@pytest.fixture(params=MANNERS)
def manner(request, lab):
    lab.manner = request.param
    return request.param


@pytest.fixture(params=["iptables", "nftables"])
def firewall(request):
    return request.param


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        uses_parts = item.function.__globals__.get("parts") is parts and "parts" in item.function.__code__.co_names
        uses_image = item.get_closest_marker("image") or item.get_closest_marker("engine")
        if uses_parts or uses_image or {"world", "version", "stack"} & set(item.fixturenames):
            item.add_marker("lab")
    _mark_variants(item for item in items if item.get_closest_marker("lab") and not item.get_closest_marker("soak"))
    items.sort(key=_place_in_the_run)


def _place_in_the_run(item):
    """Mix the tests that wait with those that compute, so that no core idles, and leave no long one for the end."""
    if item.get_closest_marker("image") or item.get_closest_marker("engine"):
        return 1  # These keep their order.
    latest = 1
    if any(words in item.nodeid for words in LONGEST):
        latest = 0.5
    elif any(words in item.nodeid for words in LONG) and item.get_closest_marker("lab"):
        latest = 0.75
    elif item.get_closest_marker("lab"):
        latest = 0.92
    return latest * crc32(item.nodeid.encode()) / 2**32


def _mark_variants(items):
    """Leave one case of each lab test to `make test`: the first that is on the image's tailscaled, if any is."""
    cases_by_test = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("version_matters"):
            cases_by_test[item.function].append(item)
    for cases in cases_by_test.values():
        _, *variants = sorted(cases, key=lambda case: parts.OLD in str(case.callspec.params))
        for variant in variants:
            variant.add_marker("variant")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    for name in ("lab", "sandbox"):
        surroundings = getattr(item, "funcargs", {}).get(name)
        if report.failed and surroundings and call.when != "teardown":
            report.sections += surroundings.logs()
    return report
