"""Every feature against every disturbance, on real parts, before the judge of docs/contributing/lab.md."""

import itertools
import os
import random
import time
from contextlib import ExitStack

import pytest

from tests.lab import parts
from tests.matrix.disturbances import DISTURBANCES
from tests.matrix.features import FEATURES, NAME
from tests.support.waiting import eventually

SEED = int(os.environ.get("CONTAINERBOOT_LAB_SEED", "1"))
BACKENDS = ("iptables", "nftables")
LONGEST_LIE_SECONDS, RECOVERY_SECONDS = 30, 75


class Case:
    def __init__(self, lab, firewall, feature, disturbances):
        needs = {each.needs for each in disturbances}
        self.lab, self.feature = lab, feature(lab, firewall, has_secret="secret" in needs, has_config="config" in needs)
        self.restarts_allowed, self.settles_by = sum(each.restarts for each in disturbances), 0
        self.logs_in_again = any(
            each.name in ("key_expiry", "login_by_hand", "logout_by_hand") for each in disturbances
        )
        pod = self.feature.pod
        self._starts = pod.directory / "starts"
        pod.shim("tailscaled", f'echo >>{self._starts}; exec {parts.tailscale(parts.NEW)}/tailscaled "$@"')
        self.start()
        self.container.await_started()
        self.feature.approve(pod.device)
        self.ids = {pod.device.id}

    def start(self):
        self.container = self.feature.container = self.feature.pod.run()
        self._notices_while_passing = None

    def devices(self):
        return self.lab.control.named(NAME)

    def node_key(self):
        return next(
            node["Key"] for node in self.lab.control.call("devices") if node["ID"] == self.feature.device.number
        )

    def _is_as_configured(self):
        try:
            return self.feature.answers() if self.feature.is_on else self.feature.is_closed()
        except (OSError, AssertionError):
            return False

    def _is_ready(self):
        try:
            return self.container.get("/readyz", timeout=2).status == 200
        except OSError:
            return False

    def watch(self, seconds, *, until_well):
        """Judge for that long, and then until the node is well, or else at least honest."""
        started, lying_since = time.monotonic(), None
        while True:
            assert self.container.is_running
            is_ready, is_right, now = self._is_ready(), self._is_as_configured(), time.monotonic()
            self._check_notices_of_visits(is_right)
            lying_since = (lying_since or now) if is_ready and not is_right else None
            assert not lying_since or now - lying_since < LONGEST_LIE_SECONDS, "ready, but not as it is configured"
            if now - started >= seconds and (is_ready and is_right if until_well else not lying_since):
                return
            assert now - started < RECOVERY_SECONDS, f"ready: {is_ready}, as configured: {is_right}"
            time.sleep(0.5)

    def _check_notices_of_visits(self, is_right):
        """None may begin after a request has passed, while every later one does."""
        count = self.container.log.count("notice: Visits to")
        if is_right and self.feature.is_on:
            assert self._notices_while_passing in (None, count), "visits are said to fail, and they pass"
        self._notices_while_passing = count if is_right and self.feature.is_on else None

    def judge(self):
        self.watch(max(1, self.settles_by - time.monotonic()), until_well=True)
        assert {device.id for device in self.devices()} == self.ids
        assert len(self._starts.read_text()) - 1 <= self.restarts_allowed
        assert self.feature.leaks() == []
        assert not any("Traceback" in container.log for container in self.feature.pod.containers)


def overlaps(first, second):
    """Whether the second can happen while the first lasts. Otherwise it follows once the node is well again."""
    cuts_control = first.name == "control_outage" and second.needs_control
    # A key that could not be stored is unknown to the lab's control server, which has no memory of machines.
    loses_key = first.name in ("full_disk", "api_outage") and second.needs_control and second.name != "neighbour"
    return first.seconds and not (first.stops_all or cuts_control or loses_key)


def run(lab, firewall, feature, disturbances):
    case = Case(lab, firewall, feature, disturbances)
    case.watch(0, until_well=True)
    with ExitStack() as lasting:
        for each, following in itertools.zip_longest(disturbances, disturbances[1:]):
            lasting.enter_context(each.during(case))
            if not (following and overlaps(each, following)):
                case.watch(each.seconds or 2, until_well=False)
                lasting.close()
                case.judge()
    if not case.feature.is_on:  # What was closed must stay so.
        case.container.kill()
        case.start()
        case.restarts_allowed += 1
        eventually(lambda: case.container.has_logged("Node state: Running", 1))
        case.judge()


def applies(feature, disturbances):
    needs = {each.needs for each in disturbances} | ({"secret", "config"} if feature.is_operators else set())
    return not (needs >= {"secret", "disk"} or needs >= {"config", "flags"})


def cases(size):
    return [
        pytest.param(
            firewall, feature, chosen, id="-".join([firewall, feature.__name__, *(each.name for each in chosen)])
        )
        for firewall, feature, chosen in itertools.product(
            BACKENDS, FEATURES, itertools.permutations(DISTURBANCES, size)
        )
        if applies(feature, chosen)
    ]


PAIRS, TRIPLES = cases(1), random.Random(SEED).sample(cases(2), 200)
ARGUMENTS = ("backend", "feature", "disturbances")


@pytest.mark.parametrize(ARGUMENTS, random.Random(SEED).sample(PAIRS, 10) + TRIPLES[:2])
def test_a_sample(lab, backend, feature, disturbances):
    run(lab, backend, feature, disturbances)


@pytest.mark.soak
@pytest.mark.parametrize(ARGUMENTS, PAIRS + TRIPLES)
def test_in_full(lab, backend, feature, disturbances):
    run(lab, backend, feature, disturbances)
