"""A seeded run of mixed faults under traffic. Afterwards all must match the last good config, on the same device."""

import fcntl
import json
import os
import random
import signal
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.bench.usage import lasting_descriptors, memory_mib
from tests.lab.acme import CertificateAuthority
from tests.lab.api_relay import ApiRelay
from tests.lab.cluster import Secret
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import Repeating, ask, assert_reaches, tcp_name, udp_flow
from tests.support.configs import ingress_entry, site
from tests.support.waiting import eventually

SERVICE, SITE, WIKI = "100.100.9.9", "100.100.9.10", f"wiki.{DOMAIN}"
NO_CERTIFICATE = {"tls.crt": "", "tls.key": ""}
BROKEN = ('{"svc:db": {"IPv4Map', "[]", "\0\0\0", '{"a":' * 500)
LONGEST_LIE_SECONDS = 30
SEED = int(os.environ.get("CONTAINERBOOT_LAB_SEED", "1"))


class FaultRun:
    def __init__(self, lab, version, firewall):
        self.random = random.Random(SEED)
        self.lab, self.client = lab, lab.node()
        self.backends = [lab.backend(f"backend-{number}") for number in range(3)]
        self.ca, self.tls_secret = lab.own(CertificateAuthority(lab)), Secret(lab.namespace, WIKI)
        self.tls_secret.create(NO_CERTIFICATE)
        lab.control.call("dns", {"CertDomains": [WIKI]})
        self.pod = lab.ingress_replica(
            "ingress-0", version, TS_DEBUG_FIREWALL_MODE=firewall, CONTAINERBOOT_DRAIN="0", **self.ca.env
        )
        self.relay = lab.own(ApiRelay(lab, self.pod))
        self._turn_away_once(lambda call: not call.is_ours and "/data/profile-" in call.body)  # Its first login.
        self.lock = self.pod.mounts["/run/xtables.lock"] = self.pod.directory / "xtables.lock"
        self.lock.touch()
        self.good_ingress()
        self.good_serve()
        self.good_config()
        self.container = self.pod.start()
        self.device = self.pod.device
        lab.control.approve_routes(self.device, services={"svc:db": [SERVICE], "svc:wiki": [SITE]})
        assert_reaches(self.client, SERVICE, self.backend)  # A UDP socket keeps the route that it first found.
        self.kills = 0
        self.in_place = [
            self.api_outage, self.control_outage, self.good_ingress, self.good_serve, self.good_config,
            self.broken_ingress, self.broken_serve, self.broken_config, self.hold_xtables_lock,
            self.turn_away_a_login_write, self.ask_us_to_retry_later, self.take_patch_away,
        ]  # fmt: skip
        # Nothing tells the entrypoint of these.
        self.silent = [
            self.flush_rules, self.flush_everything, self.restore_old_rules, self.put_a_rule_ahead,
            self.turn_forwarding_off, self.delete_tunnel, self.freeze_daemon,
        ]  # fmt: skip
        # These are undone only once they have been noticed.
        self.losses = [self.empty_state_secret, self.empty_tls_secret]
        self.lying_since, self.honest_answers, self.is_resting = None, 0, False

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
            [site(address, f"ingress-0.{DOMAIN}"), {"TCP": {"80": {"TCPForward": f"{address}:8080"}}}]
        )
        self.serve["Services"] = {"svc:wiki": site(self.backends[0].ipv4, WIKI, 443)}
        self.pod.proxies.put("serve-config.json", self.serve)
        self.serve_is_broken = False

    def good_config(self):
        self.advertised = ["svc:db", "svc:wiki", f"svc:other-{self.random.randrange(50)}"]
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

    def flush_everything(self):
        self.pod.sh("iptables -t nat -F; nft flush ruleset")

    def restore_old_rules(self):
        """As many rules as before, and another backend."""
        another = next(each for each in self.backends if each is not self.backend)
        edit = f"sed 's/{self.backend.ipv4}$/{another.ipv4}/'"
        self.pod.sh(f"iptables-legacy-save -t nat | {edit} | iptables-legacy-restore", check=False)
        table = "table inet containerboot"
        self.pod.sh(f't=$(nft list {table} | {edit}); [ -z "$t" ] || echo "delete {table}; $t" | nft -f -', check=False)

    def put_a_rule_ahead(self):
        if self.pod.env["TS_DEBUG_FIREWALL_MODE"] == "iptables":
            self.pod.sh(f"iptables -t nat -I PREROUTING -d {SERVICE} -j DNAT --to 10.99.0.1")
        else:
            rule = f"ip daddr {SERVICE} dnat ip to 10.99.0.1"
            self.pod.sh(f"nft insert rule inet containerboot prerouting {rule}", check=False)

    def turn_forwarding_off(self):
        self.pod.sh("sysctl -w net.ipv4.ip_forward=0")

    def delete_tunnel(self):
        self.pod.sh("ip link delete tailscale0", check=False)

    def freeze_daemon(self):
        self.kill_daemon(signal.SIGSTOP)

    def hold_xtables_lock(self):
        with open(self.lock) as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            self._meanwhile()

    def api_outage(self):
        with self.lab.world.outage(self.relay.port, source=self.pod):
            self._meanwhile()

    def _turn_away_once(self, is_meant, headers=None):
        def fault(call):
            if is_meant(call):
                self.relay.fault = lambda call: None
                return 429, headers or {}
            return None

        self.relay.fault = fault

    def turn_away_a_login_write(self):
        self._turn_away_once(lambda call: not call.is_ours and "/data/profile-" in call.body)
        self.good_config()

    def ask_us_to_retry_later(self):
        self._turn_away_once(lambda call: call.is_ours, {"Retry-After": 8})
        self.good_ingress()

    def take_patch_away(self):
        self.pod.allow("get", "update")
        self._meanwhile()
        self.pod.allow("get", "update", "patch")

    def empty_state_secret(self):
        backup = self.pod.secret.read()
        self.pod.secret.patch(dict.fromkeys(backup))
        self._await_reason("a restart will make a new device")
        self.pod.secret.patch(backup)

    def empty_tls_secret(self):
        with self.ca.outage():
            self.tls_secret.patch(NO_CERTIFICATE)
            self._await_reason(f"certificate for {WIKI}")

    def _await_reason(self, text):
        eventually(lambda: text in self.container.get("/readyz").text, 2 * LONGEST_LIE_SECONDS, 0.5)

    def control_outage(self):
        with self.lab.control.outage():
            self._meanwhile()

    def _meanwhile(self):
        choices = [self.good_ingress, self.good_serve, self.good_config]
        self.random.choice(choices + [self.kill_daemon] * self.may_restart)()
        time.sleep(self.random.uniform(0.5, 2))

    def kill_daemon(self, number=signal.SIGKILL):
        if self.kills < 3:  # Five failures are fatal, and an outage just as tailscaled starts is one too.
            self.kills += 1
            self._signal(lambda process: process.name() == "tailscaled", number)

    def _signal(self, is_meant, number):
        for process in self.container.processes():
            with suppress(psutil.NoSuchProcess):
                if is_meant(process):
                    process.send_signal(number)

    def restart_container(self):
        self.container.kill() if self.random.random() < 0.5 else self.container.stop()
        if self.config_is_broken:  # Fatal at start, by design: a new container has no last good one.
            self.good_config()
        # A first daemon that dies before it has answered is fatal too.
        self.container, self.kills = self.pod.run().await_log("Node state"), 0

    def inject(self, count, settle, *, may_restart):
        self.may_restart = may_restart
        faults = self.in_place + self.silent + self.losses + [self.kill_daemon, self.restart_container] * may_restart
        order = []
        while len(order) < count:
            order += self.random.sample(faults, len(faults))
        for fault in order[:count]:
            print(fault.__name__, end=" ", flush=True)
            # Half of these meet a ready node and are left alone, so that a false "ready" has time to show.
            is_alone = fault in self.losses or (fault in self.silent and self.random.random() < 0.5)
            if is_alone:
                settle()
            fault()
            if fault in self.silent:
                self.lying_since = None
            settle() if is_alone else time.sleep(self.random.uniform(0, 1.5))
            assert self.container.is_running

    def check_honesty(self):
        """How long /readyz has been 200 while what it promises has been false."""
        since, now = self.lying_since, time.monotonic()
        try:
            is_ready = not self.is_resting and self.container.get("/readyz").status == 200
        except OSError:
            is_ready = False
        if is_ready and not self._keeps_its_promise():
            self.lying_since = self.lying_since or now
            return now - since if since and since == self.lying_since else 0
        if since and now - since > LONGEST_LIE_SECONDS / 2:
            print(f"[falsely ready for {now - since:.0f} s]", end=" ", flush=True)  # Among the faults that caused it.
        self.lying_since, self.honest_answers = None, self.honest_answers + is_ready
        return 0

    def usage_at_rest(self):
        """Nobody asks /readyz meanwhile, since each request is a descriptor."""
        self.is_resting = True
        descriptors = lasting_descriptors(self.container)
        print(f"\nOpen: {descriptors}")
        usage = memory_mib(self.container), len(descriptors), len(self.pod.rules())
        self.is_resting = False
        return usage

    def _keeps_its_promise(self):
        with suppress(OSError, KeyError):
            stored = self.pod.secret.read()
            claims = json.loads(stored["ingress-config.json"])["configs"].values()
            return (
                tcp_name(self.client, SERVICE) == self.backend.name
                and self.ca.fetch(self.client, SITE, WIKI) == self.backends[0].name
                and json.loads(stored[stored["_current-profile"]])["Config"]["NodeID"] == self.device.id
                and stored["_current-profile"] in stored["_profiles"]
                and stored["_machinekey"]
                and self._forwarded() == sorted(each["ClusterIP"] for claim in claims for each in claim.values())
            )
        return False

    def _forwarded(self):
        return sorted(rule.split()[-1] for rule in self.pod.rules() if " dnat " in rule.lower())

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
        eventually(lambda: self._keeps_its_promise() and self._matches(), 120, 0.5)
        assert_reaches(self.client, SERVICE, self.backend)
        eventually(lambda: ask(flow) == self.backend.name)
        assert [device.id for device in self.lab.control.named("ingress-0")] == [self.device.id]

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
        assert self._forwarded() == sorted(wanted)
        # Two clamps a family, and in the legacy tables two jumps as well.
        assert len(rules) == len(wanted) + (8 if self.pod.env["TS_DEBUG_FIREWALL_MODE"] == "iptables" else 4)
        return True


@contextmanager
def under_traffic(run):
    """Gives the function that waits for all to settle. At the end, broken files must cost no request."""
    with (
        udp_flow(run.client, SERVICE) as watched,
        udp_flow(run.client, SERVICE) as busy,
        Repeating(lambda: tcp_name(run.client, SERVICE), 0.05) as tcp,
        Repeating(lambda: ask(busy), 0.05) as udp,
        Repeating(run.check_honesty, 0.5) as lies,
    ):
        yield lambda: run.assert_settles(watched)
        run.assert_settles(watched)
        # Fresh answers show that no request from before the recovery is still on its way to a timeout.
        counts = [(load, len(load.results)) for load in (tcp, udp)]
        eventually(lambda: all(load.results[count:][-5:] == [run.backend.name] * 5 for load, count in counts))
        marks = [(load, len(load.results), len(load.errors)) for load in (tcp, udp)]
        run.assert_broken_files_change_nothing()
        eventually(lambda: all(len(load.results) >= results + 20 for load, results, _ in marks))
    for load, results, errors in marks:
        assert (set(load.results[results:]), load.errors[errors:]) == ({run.backend.name}, [])
        assert set(load.results) <= {backend.name for backend in run.backends}
    print(f"\nThe longest false ready lasted {max(lies.results):.1f} s; {run.honest_answers} answers were true.")
    assert (lies.errors, run.honest_answers > 0) == ([], True)
    assert max(lies.results) < LONGEST_LIE_SECONDS
    assert not any("Traceback" in container.log for container in run.pod.containers)


@pytest.mark.timeout(600)
def test_all_converges_after_a_short_run_of_faults(lab, stack):
    run = FaultRun(lab, *stack)
    with under_traffic(run) as settle:
        settle()
        run.inject(24, settle, may_restart=True)


def test_a_daemon_that_starts_from_a_copy_of_its_config_leaves_no_descriptor_behind(lab):
    pod = lab.proxy()
    container = pod.start()
    before = lasting_descriptors(container)
    pod.config.put("cap-106.hujson", "[]")
    container.await_log("What is in force stays")
    for life in (2, 3):
        container.daemon.kill()
        container.await_log("Startup complete", times=life)
        assert any("/fd/" in word for word in container.daemon.cmdline())
    assert len(lasting_descriptors(container)) == len(before)


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_200_faults_leave_no_growth(lab, stack):
    """The second half keeps one supervisor alive, since a restart would hide a leak."""
    run, figures = FaultRun(lab, *stack), []
    with under_traffic(run) as settle:
        run.inject(99, settle, may_restart=True)
        run.restart_container()
        for count in (20, 40, 40):
            run.inject(count, settle, may_restart=False)
            settle()
            figures.append(run.usage_at_rest())
    print(f"(MiB, descriptors, rules) after 120, 160 and 200 faults: {figures}")
    (first_memory, *first_counts), (last_memory, *last_counts) = figures[0], figures[-1]
    assert last_memory < first_memory + 2
    assert all(last <= first for first, last in zip(first_counts, last_counts, strict=True))
