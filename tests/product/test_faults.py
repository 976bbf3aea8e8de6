"""A seeded run of mixed faults under traffic. Afterwards all must match the last good config, on the same device."""

import json
import os
import random
import time
from contextlib import suppress

import psutil
import pytest

from tests.bench.usage import memory_mib
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import Repeating, ask, assert_reaches, tcp_name, udp_flow
from tests.support.configs import ingress_entry, site
from tests.support.waiting import eventually

SERVICE = "100.100.9.9"
BROKEN = ('{"svc:db": {"IPv4Map', "[]", "\0\0\0", '{"a":' * 500)
SEED = int(os.environ.get("CONTAINERBOOT_LAB_SEED", "1"))


class FaultRun:
    def __init__(self, lab, version, firewall):
        self.random = random.Random(SEED)
        self.lab, self.client = lab, lab.node()
        self.backends = [lab.backend(f"backend-{number}") for number in range(3)]
        self.pod = lab.ingress_replica("ingress-1", version, TS_DEBUG_FIREWALL_MODE=firewall, CONTAINERBOOT_DRAIN="0")
        self.good_ingress()
        self.good_serve()
        self.good_config()
        self.container = self.pod.start()
        self.device = self.pod.device
        lab.control.approve_routes(self.device, services={"svc:db": [SERVICE]})
        assert_reaches(self.client, SERVICE, self.backend)  # A UDP socket keeps the route that it first found.
        self.kills = 0
        self.in_place = [
            self.api_outage, self.control_outage, self.flush_rules, self.good_ingress, self.good_serve,
            self.good_config, self.broken_ingress, self.broken_serve, self.broken_config,
        ]  # fmt: skip

    def good_ingress(self):
        self.backend = self.random.choice(self.backends)
        self.ingress = {"svc:db": ingress_entry((SERVICE, self.backend.ipv4))}
        for number in self.random.sample(range(1, 50), 10):
            self.ingress[f"svc:other-{number}"] = ingress_entry((f"fd7a:115c:a1e0::9:{number}", f"fd00:43::{number}"))
        self.pod.proxies.put("ingress-config.json", self.ingress)
        self.ingress_is_broken = False

    def good_serve(self):
        address = self.random.choice(self.backends).ipv4
        self.serve = self.random.choice(
            [site(address, f"ingress-1.{DOMAIN}"), {"TCP": {"80": {"TCPForward": f"{address}:8080"}}}]
        )
        self.pod.proxies.put("serve-config.json", self.serve)
        self.serve_is_broken = False

    def good_config(self):
        self.advertised = ["svc:db", f"svc:other-{self.random.randrange(50)}"]
        self.pod.configure(AdvertiseServices=self.advertised)
        self.config_is_broken = False

    def broken_ingress(self):
        self.pod.proxies.put("ingress-config.json", self.random.choice(BROKEN))
        self.ingress_is_broken = True

    def broken_serve(self):
        self.pod.proxies.put("serve-config.json", self.random.choice([*BROKEN, '{"TCP": {"80": {"HTTP": 5}}}']))
        self.serve_is_broken = True

    def broken_config(self):
        self.pod.config.put("cap-106.hujson", self.random.choice([*BROKEN, '{"Version": "alpha0", "Unknown": 1}']))
        self.config_is_broken = True

    def flush_rules(self):
        legacy = [
            f"{tool} -t {table} -F {chain}"
            for tool in ("iptables", "ip6tables")
            for table, chain in (("nat", "PREROUTING"), ("nat", "CB-DNAT"), ("mangle", "CB-FORWARD"))
        ]
        self.pod.sh(f"{self.random.choice(legacy)} || true; nft flush table inet containerboot || true")

    def api_outage(self):
        with self.pod.api_outage():
            self._meanwhile()

    def control_outage(self):
        with self.lab.control.outage():
            self._meanwhile()

    def _meanwhile(self):
        choices = [self.good_ingress, self.good_serve, self.good_config]
        self.random.choice(choices + [self.kill_daemon] * self.may_restart)()
        time.sleep(self.random.uniform(0.5, 2))

    def kill_daemon(self):
        if self.kills < 4:  # A fifth would be fatal, by design.
            self.kills += 1
            for process in self.container.processes():
                with suppress(psutil.NoSuchProcess):
                    if process.name() == "tailscaled":
                        process.kill()

    def restart_container(self):
        self.container.kill() if self.random.random() < 0.5 else self.container.stop()
        if self.config_is_broken:  # Fatal at start, by design: a new container has no last good one.
            self.good_config()
        # A first daemon that dies before it has answered is fatal too.
        self.container, self.kills = self.pod.run().await_log("Node state"), 0

    def inject(self, count, *, may_restart):
        self.may_restart = may_restart
        faults = self.in_place + [self.kill_daemon, self.restart_container] * may_restart
        order = []
        while len(order) < count:
            order += self.random.sample(faults, len(faults))
        for fault in order[:count]:
            print(fault.__name__, end=" ", flush=True)
            fault()
            time.sleep(self.random.uniform(0, 1.5))
            assert self.container.is_running

    def assert_settles(self, flow):
        """Each broken file goes back to the last good one, and nothing else is touched."""
        for is_broken, restore in (
            (self.ingress_is_broken, lambda: self.pod.proxies.put("ingress-config.json", self.ingress)),
            (self.serve_is_broken, lambda: self.pod.proxies.put("serve-config.json", self.serve)),
            (self.config_is_broken, self.pod.configure),
        ):
            if is_broken:
                restore()
        self.ingress_is_broken = self.serve_is_broken = self.config_is_broken = False
        eventually(self._matches, 90, 0.5)
        assert_reaches(self.client, SERVICE, self.backend)
        eventually(lambda: ask(flow) == self.backend.name)
        assert [device.id for device in self.lab.control.named("ingress-1")] == [self.device.id]

    def assert_broken_files_change_nothing(self):
        self.broken_ingress()
        self.broken_serve()
        self.broken_config()
        eventually(lambda: len(self.container.get("/readyz").text.splitlines()) == 3 + 1)  # And one on the probe.
        assert self._matches(ready=False)

    def _matches(self, *, ready=True):
        reply = self.container.get("/readyz")
        assert (reply.status == 200) == ready, reply.text
        stored, rules = self.pod.secret.read(), self.pod.rules()
        assert json.loads(stored["ingress-config.json"])["configs"] == self.ingress
        assert (stored["device_id"], stored["device_fqdn"]) == (self.device.id, self.device.fqdn)
        assert json.loads(stored[stored["_current-profile"]])["AdvertiseServices"] == self.advertised
        assert self.container.serve_config == self.serve
        wanted = [mapping["ClusterIP"] for entry in self.ingress.values() for mapping in entry.values()]
        assert sorted(rule.split()[-1] for rule in rules if " dnat " in rule.lower()) == sorted(wanted)
        # Two clamps a family, and in the legacy tables two jumps as well.
        assert len(rules) == len(wanted) + (8 if self.pod.env["TS_DEBUG_FIREWALL_MODE"] == "iptables" else 4)
        return True


def under_traffic(run, steps):
    with (
        udp_flow(run.client, SERVICE) as watched,
        udp_flow(run.client, SERVICE) as busy,
        Repeating(lambda: tcp_name(run.client, SERVICE), 0.05) as tcp,
        Repeating(lambda: ask(busy), 0.05) as udp,
    ):
        steps(lambda: run.assert_settles(watched))
    assert tcp.results
    assert udp.results
    assert not any("Traceback" in container.log for container in run.pod.containers)


def test_all_converges_after_a_short_run_of_faults(lab, stack):
    run = FaultRun(lab, *stack)

    def steps(settle):
        settle()
        run.inject(22, may_restart=True)
        settle()
        run.assert_broken_files_change_nothing()

    under_traffic(run, steps)


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_200_faults_leave_no_growth(lab, stack):
    """The second half keeps one supervisor alive, since a restart would hide a leak."""
    run, figures = FaultRun(lab, *stack), []

    def steps(settle):
        run.inject(99, may_restart=True)
        run.restart_container()
        for count in (20, 40, 40):
            settle()
            run.kill_daemon()
            run.inject(count, may_restart=False)
            settle()
            descriptors = min(run.container.supervisor.num_fds() for _ in range(200))
            figures.append((memory_mib(run.container), descriptors, len(run.pod.rules())))
        run.assert_broken_files_change_nothing()

    under_traffic(run, steps)
    print(f"\n(MiB, descriptors, rules) after 120, 160 and 200 faults: {figures}")
    (first_memory, *first_counts), (last_memory, *last_counts) = figures[0], figures[-1]
    assert last_memory < first_memory + 2
    assert all(last <= first for first, last in zip(first_counts, last_counts, strict=True))
