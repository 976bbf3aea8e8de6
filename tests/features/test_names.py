"""The resolver, judged by what each DNS server is asked. tests/engines has it under Docker and a kubelet."""

import random
import socket
from contextlib import suppress

import dns.flags
import dns.message
import pytest

from containerboot.features.names.server import MOST_CONNECTIONS
from tests.lab import parts
from tests.lab.hardships import FLUSH_FIREWALL
from tests.lab.internet import Internet, Wire, WireGuardOnlyExit, behind_exit_node, exit_node
from tests.lab.names import DnsServer, ask, exchange, look_up, resolv_conf
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, tcp_name
from tests.lab.world import BRIDGE4
from tests.support.waiting import eventually

AFAR, NEAR = "198.51.100.7", "10.43.0.9"
CLUSTER = {
    "db.shop.svc.cluster.local": NEAR,
    "kubernetes.default.svc.cluster.local": NEAR,
    "kafka.data.svc.cluster.local": NEAR,
    "kafka-0.kafka.data.svc.cluster.local": NEAR,
    "_http._tcp.db.shop.svc.cluster.local": ["SRV 0 0 80 db.shop.svc.cluster.local."],
}
SEARCH = "search shop.svc.cluster.local svc.cluster.local cluster.local office.example", "options ndots:5"
SIGNATURE = "RRSIG TXT 13 2 0 20300101000000 20200101000000 1 test. " + "A" * 86 + "=="


def near_server(lab, records, **options):
    """In the cluster or the LAN, where the tunnel does not lead."""
    host = lab.host("dns")
    return lab.own(DnsServer(host, host.ipv4, records, **options)), host


def exits_server(lab, records=None):
    gate = exit_node(lab)
    return lab.own(DnsServer(gate, "127.0.0.1", records or {"secret.example.com": AFAR})), gate


def start(pod, server, *lines, **options):
    pod.sh(f"ip route add {server.address} dev eth0")
    return pod.start(prepare=resolv_conf(f"nameserver {server.address}", *lines), **options).await_ready()


@pytest.mark.parametrize("denies_parents", [False, True], ids=["CoreDNS", "kube-dns"])
def test_a_clusters_server_sees_only_its_own_names_and_those_resolve_with_no_tunnel(lab, stack, denies_parents):
    afar, _ = exits_server(lab)
    near, _ = near_server(lab, CLUSTER | {"nas.home.arpa": NEAR}, denies_parents=denies_parents)
    pod = behind_exit_node(lab, *stack, CONTAINERBOOT_BYPASS="*.home.arpa.")
    container = start(pod, near, *SEARCH)
    own = ["db", "db.shop", "kubernetes.default", "kafka-0.kafka.data.svc.cluster.local", "nas.home.arpa"]

    assert [look_up(container, name) for name in (*own, "secret.example.com")] == [*[NEAR] * len(own), AFAR]
    assert ask(pod, near.address, "_http._tcp.db.shop.svc.cluster.local", "SRV").startswith("0 0 80")
    assert "secret.example.com.office.example" in afar.names
    with lab.control.outage():
        container.daemon.kill()
        container.await_log("Starting it again")
        assert [look_up(container, name) for name in own] == [NEAR] * len(own)
        assert ask(pod, near.address, "secret.example.com") == "SERVFAIL"
    assert {name for name in near.names if "secret" in name or "example" in name} == set()
    assert afar.askers("cluster") <= {"127.0.0.1"} and not {*CLUSTER} & afar.names

    container.kill()
    with pytest.raises(ConnectionRefusedError):
        ask(pod, near.address, "secret.example.com")


@pytest.mark.parametrize("has_resolvers", [False, True], ids=["the exit node's", "the tailnet's"])
def test_with_accept_dns_the_tailnets_names_resolve_too_and_none_leaks_while_the_tunnel_is_down(
    lab, stack, has_resolvers
):
    _, gate = exits_server(lab)
    near, _ = near_server(lab, CLUSTER)
    lab.control.call("dns", {"Proxied": True, "Resolvers": [{"Addr": near.address}] * has_resolvers})
    pod = behind_exit_node(lab, *stack, TS_ACCEPT_DNS="true", CONTAINERBOOT_KILL_SWITCH="true")
    container = start(pod, near, *SEARCH)
    expected = {"gate": gate.device.ipv4, "db": NEAR, "kubernetes.default": NEAR, "secret.example.com": AFAR}
    assert "100.100.100.100" in container.path("/etc/resolv.conf").read_text()
    assert {name: look_up(container, name) for name in expected} == expected

    container.daemon.kill()
    container.await_log("Startup complete", times=2).await_ready()
    assert {name: look_up(container, name) for name in expected} == expected

    container.tailscale("set", "--exit-node=")
    eventually(lambda: "no exit node is set" in container.get("/healthz").text)
    assert ask(pod, "100.100.100.100", "secret.example.com") == "SERVFAIL"
    assert (look_up(container, "db"), near.askers("secret")) == (NEAR, set())


def test_in_a_tailnet_with_its_own_resolvers_a_backends_name_and_the_tailnets_both_resolve(lab, stack):
    peer, web = lab.node("peer"), lab.backend("web")
    near, _ = near_server(lab, {"web": web.ipv4})
    tailnets = lab.own(DnsServer(peer, peer.device.ipv4, {"example.com": AFAR, "printer": AFAR}))
    version, firewall = stack
    env = {"TS_USERSPACE": "false", "TS_ACCEPT_DNS": "true", "TS_DEBUG_FIREWALL_MODE": firewall}
    pod = lab.sidecar(version=version, CONTAINERBOOT_SERVE=f"tcp:80=web:{PORT}", **env)
    lab.control.call("dns", {"Proxied": True})
    container = pod.start(prepare=resolv_conf(f"nameserver {near.address}")).await_ready()
    assert look_up(container, "web") == web.ipv4 and ":65153" not in pod.sh("ss -lun")  # It is not needed yet.

    lab.control.call("dns", {"Proxied": True, "Resolvers": [{"Addr": tailnets.address}]})
    eventually(lambda: ask(pod, "100.100.100.100", "example.com", timeout=1) == AFAR and ":65153" in pod.sh("ss -lun"))
    container.await_ready()
    expected = {"web": web.ipv4, "peer": peer.device.ipv4, "example.com": AFAR, "printer": AFAR}
    assert {name: look_up(container, name) for name in expected} == expected
    assert ask(pod, "100.100.100.100", "web", over_tcp=True) == ask(pod, "fd7a:115c:a1e0::53", "web") == web.ipv4
    assert tcp_name(peer, pod.device.ipv4, 80) == "web"
    assert container.stop() == 0
    assert "6515" not in pod.sh("iptables-legacy-save; ip6tables-legacy-save; nft list ruleset")


def test_a_start_with_accept_dns_and_no_switch_finds_its_login_server_past_an_earlier_runs_rules(lab):
    exits_server(lab)
    near, _ = near_server(lab, {"login.test": BRIDGE4, "db": NEAR})
    pod = behind_exit_node(lab, parts.NEW, "iptables", TS_ACCEPT_DNS="true", TS_STATE_DIR=None)
    pod.env["TS_EXTRA_ARGS"] = pod.env["TS_EXTRA_ARGS"].replace(BRIDGE4, "login.test")
    start(pod, near).kill()
    pod.env |= {"CONTAINERBOOT_KILL_SWITCH": "false", "TS_DEBUG_FIREWALL_MODE": "nftables"}
    container = pod.start(prepare=resolv_conf(f"nameserver {near.address}")).await_ready()
    assert [look_up(container, name) for name in ("db", "secret.example.com")] == [NEAR, AFAR]


def test_answers_pass_unchanged_over_udp_and_tcp_in_both_families(lab, firewall):
    records = {"big.test": [*(f"TXT {str(digit) * 250}" for digit in range(4)), SIGNATURE]}
    afar, _ = exits_server(lab, records)
    near, host = near_server(lab, {"big": records["big.test"]})
    pod = behind_exit_node(lab, parts.NEW, firewall)
    start(pod, near, f"nameserver {host.ipv6}")
    for server in (host.ipv4, host.ipv6):
        for name, origin in (("big.test", afar), ("big", near)):
            signed = dns.message.make_query(name, "TXT", want_dnssec=True, payload=1232).to_wire()
            for over_tcp in (False, True):
                answer = exchange(pod, server, signed, over_tcp=over_tcp)
                assert answer == signed[:2] + origin.last_answer[2:] and len(dns.message.from_wire(answer).answer) == 2
            short = exchange(pod, server, dns.message.make_query(name, "TXT").to_wire())
            assert len(short) <= 512 and dns.message.from_wire(short).flags & dns.flags.TC


def test_bad_queries_and_floods_stop_neither_near_names_nor_the_node_and_no_peer_gets_an_answer(lab):
    afar, gate = exits_server(lab)
    near, host = near_server(lab, {"db": NEAR})
    pod = behind_exit_node(lab, parts.NEW, "nftables")
    container = start(pod, near)
    good = dns.message.make_query("secret.example.com", "A").to_wire()
    for bad in (good[:-3], good[:12] + b"\xc0\x0c\0\1\0\1", good + bytes(5000)):
        assert exchange(pod, near.address, bad)[3] == 1
        with suppress(ConnectionResetError):
            assert exchange(pod, near.address, bad, over_tcp=True) == b""

    afar.is_silent, chance = True, random.Random(1)
    with pod.connect(near.address, 53, kind=socket.SOCK_DGRAM, timeout=2) as flood:
        for number in range(400):
            flood.send(chance.randbytes(chance.randrange(12)))
            flood.send(dns.message.make_query(f"a.flood-{number}.test", "A").to_wire())
            if number % 50 == 0:
                assert ask(pod, near.address, "db") == NEAR
        assert flood.recv(512)[3] & 0xF == 2  # At once, where those within the limit wait for the exit node.
    assert (ask(pod, near.address, "db", timeout=2), container.get("/healthz").status) == (NEAR, 200)
    idle = [lab.own(pod.connect(near.address, 53)) for _ in range(MOST_CONNECTIONS + 1)]
    assert idle[-1].recv(1) == b""
    container.await_log("Names fail, since the exit node does not resolve them")
    afar.is_silent = False
    eventually(lambda: ask(pod, near.address, "secret.example.com") == AFAR and container.status()["notices"] == [])

    for outsider, address in ((gate, pod.device.ipv4), (host, pod.ipv4)):
        for port in (53, 65153):
            with pytest.raises(ConnectionRefusedError):
                outsider.connect(address, port)


@pytest.mark.parametrize("can_change_group", [True, False], ids=["SETGID", "no SETGID"])
def test_a_public_server_is_asked_through_the_tunnel_and_outside_only_for_the_login(lab, firewall, can_change_group):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    public = lab.own(DnsServer(lab.world, internet.ipv4, {"login.test": BRIDGE4, "*": AFAR}))
    pod = behind_exit_node(lab, parts.NEW, firewall)
    pod.env["TS_EXTRA_ARGS"] = f"--login-server={lab.control.url.replace(BRIDGE4, 'login.test')} --exit-node=gate"
    wrap = [] if can_change_group else ["setpriv", "--bounding-set=-setgid"]
    container = pod.run(prepare=resolv_conf(f"nameserver {public.address}"), wrap=wrap)
    container.await_log("The kill switch is on")
    eventually(lambda: ask(pod, public.address, "secret.example.com") == AFAR)
    assert (public.askers("secret"), public.askers("login")) == ({gate.ipv4}, {pod.ipv4})


def test_an_app_with_a_port_from_which_we_have_just_asked_gets_its_answer_and_leaks_nothing(lab, firewall):
    """The kernel remembers how it treated the last flow with those ports."""
    exits_server(lab)
    near, _ = near_server(lab, {"db": NEAR, "*": NEAR})
    pod = behind_exit_node(lab, parts.NEW, firewall)
    container = start(pod, near)
    pod.sh("sysctl -qw net.ipv4.ip_local_port_range='40000 40007'")
    for over_tcp in (False, True):
        as_ours = ["setpriv", "--regid=65151", "--clear-groups", "env", f"RES_OPTIONS={'use-vc' * over_tcp}"]
        assert container.exec(*as_ours, "getent", "ahostsv4", "login.test").stdout.startswith(NEAR)
    for _ in range(30):
        assert (ask(pod, near.address, "db"), ask(pod, near.address, "secret.example.com")) == (NEAR, AFAR)
    assert near.askers("secret") == set()


def test_a_server_in_the_containers_own_network_finds_the_login_server_and_leaks_no_other_name(lab):
    """As a Pi-hole that shares the network does, it passes queries on with IDs of its own."""
    exits_server(lab)
    near, _ = near_server(lab, {"login.test": BRIDGE4})
    pod = behind_exit_node(lab, parts.NEW, "iptables", "--exit-node=gate --exit-node-allow-lan-access")
    pod.sh(f"ip route add {near.address} dev eth0")
    pod.env["TS_EXTRA_ARGS"] = pod.env["TS_EXTRA_ARGS"].replace(BRIDGE4, "login.test")

    class Forwarder(DnsServer):
        def _answer(self, message, client, *, over_tcp):
            return message[:2] + exchange(pod, near.address, b"id" + message[2:])[2:]

    lab.own(Forwarder(pod, "127.0.0.1"))
    container = pod.start().await_ready()
    assert (look_up(container, "secret.example.com"), near.askers("secret")) == (AFAR, set())


def test_a_server_that_the_bypass_lists_by_address_is_asked_directly_and_any_other_is_not(lab, firewall):
    exits_server(lab)
    (own, _), (listed, _), (other, _) = (near_server(lab, {"*": NEAR}) for _ in range(3))
    pod = behind_exit_node(
        lab, parts.NEW, firewall, CONTAINERBOOT_BYPASS=f"{own.address},{listed.address},10.42.0.0/16"
    )
    pod.sh("ip route add 10.42.0.0/16 dev eth0")
    container = start(pod, own)
    answers = [ask(pod, each.address, "secret.example.com") for each in (own, listed, other)]
    assert answers == [AFAR, NEAR, AFAR]

    wire = lab.own(Wire(pod, lambda frame: b"\6secret" in frame))
    pod.sh("iptables-legacy -t nat -F; nft delete table inet containerboot_dns", check=False)
    for server in (own, other):
        with suppress(OSError):
            ask(pod, server.address, "secret.example.com", timeout=0.2)
    assert wire.leaks == []
    pod.sh(FLUSH_FIREWALL)
    container.await_log("Putting them back")
    eventually(lambda: ask(pod, own.address, "secret.example.com", timeout=1) == AFAR, 8)


def test_behind_a_wireguard_only_exit_node_its_own_resolver_answers(lab, version):
    near, _ = near_server(lab, {"db": NEAR})
    pod = behind_exit_node(lab, version, "nftables", f"--exit-node={WireGuardOnlyExit.ADDRESS}")
    pod.env["TS_TAILSCALED_EXTRA_ARGS"] = f"--port={WireGuardOnlyExit.PORT}"
    pod.sh(f"ip route add {near.address} dev eth0")
    container = pod.start(prepare=resolv_conf(f"nameserver {near.address}"))
    mullvad = lab.own(WireGuardOnlyExit(lab, pod, "198.19.0.53"))
    its_own = lab.own(DnsServer(mullvad.host, "198.19.0.53", {"secret.example.com": AFAR}))
    container.await_ready()
    eventually(lambda: look_up(container, "secret.example.com") == AFAR)
    assert (look_up(container, "db"), its_own.askers("secret"), near.askers("secret")) == (
        NEAR,
        {pod.device.ipv4},
        set(),
    )


def test_a_name_of_the_tailnet_stays_public_without_accept_dns(lab):
    exits_server(lab, {f"gate.{DOMAIN}": AFAR})
    near, _ = near_server(lab, {})
    lab.control.call("dns", {"Proxied": True})
    pod = behind_exit_node(lab, parts.NEW, "iptables")
    start(pod, near)
    assert ask(pod, near.address, f"gate.{DOMAIN}") == AFAR
    assert ask(pod, "100.100.100.100", f"gate.{DOMAIN}") == lab.control.device("gate").ipv4
