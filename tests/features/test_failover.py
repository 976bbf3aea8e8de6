"""CONTAINERBOOT_FAILOVER with two real replicas."""

import time
from contextlib import ExitStack
from itertools import pairwise

import pytest

from tests.lab import parts
from tests.lab.group import SERVICES, ManySites, Steering, cut_off, failover_replica, versions_of
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, Repeating, asking_from_new_ports, request
from tests.support.configs import site
from tests.support.hurry import hurried
from tests.support.notices import await_no_notice
from tests.support.waiting import eventually, throughout

ALL = sorted(SERVICES)


def approve(lab, pod):
    lab.control.approve_routes(pod.device, services={name: [address] for name, address in SERVICES.items()})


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
    eventually(lambda: all("svc:wiki" in pod.secret.json("containerboot_failover")["wanted"] for pod in group.pods))
    time.sleep(2)
    group.backend.sh("nft delete table ip down")
    eventually(lambda: all("containerboot_failover" not in pod.secret.read() for pod in group.pods))
    assert group.history(0) == group.history(1) == [ALL]


def test_a_backend_that_flaps_moves_its_services_once(lab):
    group = Group(lab)
    with cut_off(group.pods[0], group.backend, "reject"):
        group.await_served_by(1)
    before = len(group.history(0))
    for _ in range(3):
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
        approve(lab, pods[1])
        listener.settimeout(2)
        with pytest.raises(TimeoutError):
            listener.accept()
        with cut_off(pods[0], backend, "reject"):
            eventually(lambda: pods[0].secret.json("containerboot_failover")["wanted"])
            throughout(lambda: container.advertised == ALL, 2)


def test_it_works_beside_services_that_are_advertised_from_the_serve_config(lab):
    backend, env = lab.backend(), {"TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT": "true"}
    pods = [failover_replica(lab, f"ingress-{number}", backend, parts.OLD, **env) for number in range(2)]
    container, _ = (pod.start(*hurried("failover")) for pod in pods)
    approve(lab, pods[1])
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
    approve(lab, sibling)
    pod.start().stop()
    pod.configure(AuthKey=None)  # So tailscaled is launched before the Secret's reset, and is then killed.
    connects_and_then_fails = "tcp flags & psh == psh reject with tcp reset"
    with pod.api_outage(verdict=connects_and_then_fails):
        container = pod.run(*hurried("failover")).await_log("could not open its stored state")
    container.await_ready()
    with cut_off(pod, backend, "reject"):
        eventually(lambda: "svc:wiki" not in container.advertised)


def test_backends_that_are_half_dead_for_all_cause_no_withdrawal_and_next_to_no_write(lab):
    sites = ManySites(lab, 20)
    pods = sites.replicas(3, lambda pod: pod.start(*hurried("failover")))
    with versions_of([pod.secret for pod in pods]) as versions:
        sites.make_half_dead(3)
        time.sleep(10)  # Ten rounds, as in a minute at the usual pace.
    assert all(len(pod.containers[0].advertised) == 20 and "is left to" not in pod.containers[0].log for pod in pods)
    assert max(map(len, versions)) <= 5
    with cut_off(pods[0], sites.backend, "reject"):  # So they were judging all along.
        eventually(lambda: pods[0].containers[0].advertised == ["svc:web-0", "svc:web-1", "svc:web-2"])


def with_two_backends(lab):
    """Two replicas, with svc:db, and svc:wiki whose pictures have a backend of their own."""
    backend, pictures = lab.backend(), lab.backend("pictures")
    wiki = site(backend.ipv4, f"wiki.{DOMAIN}")
    wiki["Web"][f"wiki.{DOMAIN}:80"]["Handlers"]["/pictures"] = {"Proxy": f"http://{pictures.ipv4}:{PORT}"}
    pods = [failover_replica(lab, f"ingress-{number}", backend, parts.NEW) for number in range(2)]
    for pod in pods:
        pod.proxies.put("serve-config.json", site(backend.ipv4) | {"Services": {"svc:wiki": wiki}})
    return pods, [pod.start(*hurried("failover")) for pod in pods], pictures


def test_only_a_sibling_that_is_approved_and_online_gets_a_site_and_only_for_a_lease(lab):
    (first, second), (container, sibling), pictures = with_two_backends(lab)
    with cut_off(first, pictures, "reject"):
        eventually(lambda: first.secret.json("containerboot_failover")["wanted"] == {"svc:wiki": []})
        throughout(lambda: container.advertised == ALL, 2)
        approve(lab, second)
        eventually(lambda: container.advertised == ["svc:db"])

        with lab.world.outage(lab.control.port, source=second):
            sibling.tailscale("set", "--hostname=other")  # So it sends something, and learns of the outage.
            eventually(lambda: container.advertised == ALL)
            throughout(lambda: container.advertised == ALL, 2)
        eventually(lambda: container.advertised == ["svc:db"], 60)

        sibling.kill()
        eventually(lambda: container.advertised == ALL)


def test_a_backend_that_returns_while_the_api_server_hangs_freezes_no_other_site(lab):
    (first, second), (container, _), pictures = with_two_backends(lab)
    approve(lab, second)
    fetch = asking_from_new_ports(lab.node(), first.device.ipv4, 80, f"ingress-0.{DOMAIN}")
    with ExitStack() as cut:
        cut.enter_context(cut_off(first, pictures, "reject"))
        eventually(lambda: container.advertised == ["svc:db"] and fetch() == "backend")
        container.await_ready()
        with first.api_outage(verdict="drop"), Repeating(fetch, 0.1) as requests:
            cut.close()
            time.sleep(8)  # Twice the hold.
            assert container.advertised == ["svc:db"]
    assert requests.errors == [] and set(requests.results) == {"backend"}
    eventually(lambda: container.advertised == ALL, 60)


def test_200_services_that_lose_their_backends_in_silence_are_withdrawn_together(lab):
    sites = ManySites(lab, 200)
    first, _ = sites.replicas(2, lambda pod: pod.start(*hurried("failover")))
    with cut_off(first, sites.backend):
        eventually(lambda: first.containers[0].advertised == [], 60)
    assert first.containers[0].log.count("Config file reloaded") <= 6
