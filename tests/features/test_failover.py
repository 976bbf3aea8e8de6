"""CONTAINERBOOT_FAILOVER with two real replicas."""

import time
from contextlib import ExitStack
from itertools import pairwise

import pytest

from tests.lab import parts
from tests.lab.group import SERVICES, Steering, cut_off, failover_replica
from tests.lab.traffic import PORT, request
from tests.support.hurry import hurried
from tests.support.notices import await_no_notice
from tests.support.waiting import eventually, throughout

ALL = sorted(SERVICES)


class Group:
    def __init__(self, lab, version=parts.NEW, **env):
        self.backend, self.client = lab.backend(), lab.node(version=parts.NEW)
        self.pods, self.containers = [], []
        for number in range(2):  # The first one runs before the second exists.
            pod = failover_replica(lab, f"ingress-{number}", self.backend, version, TS_ENABLE_METRICS="true", **env)
            self.pods.append(pod)
            self.containers.append(pod.start(*hurried("failover")))
        self.steering = Steering(lab, {pod.device: pod.secret for pod in self.pods}, SERVICES)
        lab.cleanup.enter_context(self.steering)
        self.await_served_by(0)

    def await_served_by(self, number):
        for address in SERVICES.values():
            eventually(lambda address=address: self._seen_from(address) == self.pods[number].ipv4, 45)

    def _seen_from(self, address):
        return request(self.client, address, PORT, timeout=1).headers["Seen-From"]

    def history(self, number):
        """What that replica has advertised, without repeats."""
        seen = [list(advertised.values())[number] for advertised in self.steering.results]
        return [seen[0], *(after for before, after in pairwise(seen) if after != before)]

    def assert_always_covered(self):
        assert all(set().union(*advertised.values()) == set(ALL) for advertised in self.steering.results)


@pytest.mark.parametrize(("release", "verdict"), [(parts.OLD, "drop"), (parts.NEW, "reject")])
def test_a_replica_leaves_its_services_to_a_sibling_and_takes_them_back(lab, release, verdict):
    group = Group(lab, release)
    first, container = group.pods[0], group.containers[0]
    with cut_off(first, group.backend, verdict):
        group.await_served_by(1)
        assert container.await_ready().advertised == []
        assert f"svc:db is left to another replica, which reaches 'tcp://{group.backend.ipv4}:{PORT}'" in container.log

        first.configure(AdvertiseServices=[*ALL, "svc:new"])  # The operator's own list still counts.
        eventually(lambda: container.advertised == ["svc:new"])
    eventually(lambda: container.advertised == ["svc:db", "svc:new", "svc:wiki"])
    await_no_notice(container, "failover")
    eventually(lambda: all("containerboot_failover" not in pod.secret.read() for pod in group.pods))


def test_the_last_replica_that_advertises_never_withdraws(lab):
    group = Group(lab)
    first, second = group.pods
    with cut_off(first, group.backend, "reject"), ExitStack() as second_cut:
        group.await_served_by(1)
        second_cut.enter_context(cut_off(second, group.backend, "reject"))
        throughout(lambda: group.containers[1].advertised == ALL, 5)
        second_cut.close()
        group.assert_always_covered()
        assert group.containers[1].stop() == 0
        eventually(lambda: group.containers[0].advertised == ALL)


def test_a_backend_that_is_down_for_everyone_withdraws_nothing(lab):
    group = Group(lab)
    chain = "type filter hook input priority 0; meta l4proto tcp reject;"
    group.backend.sh(f"nft 'add table ip down {{ chain input {{ {chain} }}; }}'")
    eventually(lambda: all("svc:wiki" in pod.secret.json("containerboot_failover")["asks"] for pod in group.pods))
    time.sleep(2)
    group.backend.sh("nft delete table ip down")
    eventually(lambda: all("containerboot_failover" not in pod.secret.read() for pod in group.pods))
    assert group.history(0) == group.history(1) == [ALL]


def test_a_backend_that_flaps_moves_its_services_once(lab):
    group = Group(lab)
    with cut_off(group.pods[0], group.backend, "reject"):
        group.await_served_by(1)
    before = len(group.history(0))
    for _ in range(5):
        time.sleep(1)
        with cut_off(group.pods[0], group.backend, "reject"):
            time.sleep(1.5)
    assert len(group.history(0)) == before
    eventually(lambda: group.containers[0].advertised == ALL)
    group.assert_always_covered()


def test_a_probe_gives_the_backend_no_connection_and_a_sibling_without_the_variable_is_not_relied_on(lab):
    backend = lab.host()
    pods = [failover_replica(lab, f"ingress-{number}", backend, parts.NEW) for number in range(2)]
    with backend.open_socket(backend.ipv4) as listener:
        listener.bind((backend.ipv4, PORT))
        listener.listen()
        pods[1].start(env={"CONTAINERBOOT_FAILOVER": None})
        container = pods[0].start(*hurried("failover"))
        listener.settimeout(3)
        with pytest.raises(TimeoutError):
            listener.accept()
        with cut_off(pods[0], backend):
            eventually(lambda: pods[0].secret.json("containerboot_failover")["asks"])
            throughout(lambda: container.advertised == ALL, 4)


def test_it_works_beside_services_that_are_advertised_from_the_serve_config(lab):
    backend, env = lab.backend(), {"TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT": "true"}
    pods = [failover_replica(lab, f"ingress-{number}", backend, parts.OLD, **env) for number in range(2)]
    container, _ = (pod.start(*hurried("failover")) for pod in pods)
    eventually(lambda: container.advertised == ["svc:wiki"])
    with cut_off(pods[0], backend, "reject"):
        eventually(lambda: "svc:wiki" not in container.advertised)
        throughout(lambda: "svc:wiki" not in container.advertised, 2)
    eventually(lambda: container.advertised == ["svc:wiki"])


def test_it_works_after_a_start_at_which_the_api_server_was_away(lab):
    backend = lab.backend()
    pod = failover_replica(lab, "ingress-0", backend, parts.NEW)
    sibling = failover_replica(lab, "ingress-1", backend, parts.NEW)
    sibling.start(*hurried("failover"))
    pod.start().stop()
    pod.configure(AuthKey=None)  # So tailscaled is launched before the Secret's reset, and is then killed.
    connects_and_then_fails = "tcp flags & psh == psh reject with tcp reset"
    with pod.api_outage(verdict=connects_and_then_fails):
        container = pod.run(*hurried("failover")).await_log("could not open its stored state")
    container.await_ready()
    with cut_off(pod, backend, "reject"):
        eventually(lambda: "svc:wiki" not in container.advertised)
