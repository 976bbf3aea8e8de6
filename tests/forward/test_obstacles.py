"""What stops forwarded traffic though our own rules are right: others' policies, the tailnet's range, lost flows."""

import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.forward.listing import parse_nft, parse_save
from containerboot.forward.obstacles import forward_policies, overlaps_tailnet
from tests.lab import parts
from tests.lab.traffic import PORT, Backend, assert_reaches, tcp_name
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

PROGRAMS = {"iptables": "iptables-legacy", "nftables": "iptables-nft"}
DOCKERS_RULES = (
    "-N DOCKER-USER",
    "-A FORWARD -j DOCKER-USER",
    "-A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
    "-A FORWARD -i docker0 ! -o docker0 -j ACCEPT",
    "-P FORWARD DROP",
)
IN_RANGE = "100.96.0.9"


def await_not_ready(container, text):
    def says():
        reply = container.get("/readyz")
        return reply.status == 503 and text in reply.text and reply.text

    return eventually(says, 30)


def start(pod):
    return pod.start(*hurried("lab firewall audit"))


def test_a_policy_of_drop_in_the_other_backend_is_named_and_its_fix_works(lab, firewall):
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar("proxy", TS_USERSPACE="false", TS_DEST_IP=backend.ipv4, TS_DEBUG_FIREWALL_MODE=firewall)
    (other,) = (program for name, program in PROGRAMS.items() if name != firewall)
    pod.sh("; ".join(f"{other} {rule}" for rule in DOCKERS_RULES))
    container = start(pod)
    said = await_not_ready(container, "has a policy of drop")
    assert ("iptables-legacy" if firewall == "nftables" else "nftables table `ip filter`") in said
    with pytest.raises(OSError):
        tcp_name(client, pod.device.ipv4)
    fix = said.partition("Run `")[2].partition("`")[0]
    pod.sh(f"{fix}; {fix.replace(' -i ', ' -o ').replace('iifname', 'oifname')}")
    container.await_ready()
    assert_reaches(client, pod.device.ipv4, backend)


def test_a_policy_of_drop_in_tailscaleds_own_backend_is_no_trouble(lab, firewall):
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar("proxy", TS_USERSPACE="false", TS_DEST_IP=backend.ipv4, TS_DEBUG_FIREWALL_MODE=firewall)
    pod.sh("; ".join(f"{PROGRAMS[firewall]} {rule}" for rule in DOCKERS_RULES))
    container = start(pod).await_ready()
    assert_reaches(client, pod.device.ipv4, backend)
    throughout(lambda: container.get("/readyz").status == 200, 4)
    assert "policy" not in "".join(container.own_lines)


def host_in_range(lab, pod):
    host = lab.host()
    host.sh(f"ip addr add {IN_RANGE}/24 dev eth0")
    pod.sh("ip addr add 100.96.0.2/24 dev eth0; ip route replace default via 10.42.0.1 src 100.96.0.2")
    lab.own(Backend(host, "backend", [IN_RANGE]))
    return host


@pytest.mark.parametrize("way", ["forward", "serve", "route", "egress"])
def test_a_neighbour_in_the_tailnets_range_is_named(lab, firewall, way):
    peer = lab.node("peer", version=parts.NEW)
    env = {
        "forward": {"TS_DEST_IP": IN_RANGE},
        "serve": {"CONTAINERBOOT_SERVE": f"tcp:{PORT}={IN_RANGE}:{PORT}"},
        "route": {"TS_ROUTES": "100.96.0.8/29"},
        "egress": {"TS_TAILNET_TARGET_IP": peer.device.ipv4},
    }[way]
    pod = lab.sidecar("proxy", parts.NEW, TS_USERSPACE="false", TS_DEBUG_FIREWALL_MODE=firewall, **env)
    neighbour = host_in_range(lab, pod)
    container = start(pod)
    lab.control.approve_routes(pod.device, ["100.96.0.8/29"] if way == "route" else [])
    asking = (neighbour, "100.96.0.2") if way == "egress" else (peer, IN_RANGE if way == "route" else pod.device.ipv4)
    await_not_ready(container, "is in 100.64.0.0/10")
    with pytest.raises(OSError):
        tcp_name(*asking)
    lab.control.edit(pod.device, Attribute="disable-linux-cgnat-drop-rule")
    if way == "serve":
        container.await_ready()
        eventually(lambda: tcp_name(*asking))
    else:
        throughout(lambda: "no setting lifts the rule" in container.get("/readyz").text, 2)
        with pytest.raises(OSError):
            tcp_name(*asking)


def test_a_backend_in_the_tailnet_is_no_trouble(lab):
    pod = lab.sidecar("proxy", TS_USERSPACE="false", TS_DEST_IP=lab.node("db").device.ipv4)
    container = start(pod).await_ready()
    throughout(lambda: container.get("/readyz").status == 200, 4)


def test_an_egress_proxy_keeps_its_own_connections_through_a_flush_of_conntrack(lab, firewall):
    target, client, server = lab.node("db"), lab.host(), lab.host()
    pod = lab.proxy(TS_TAILNET_TARGET_IP=target.device.ipv4, TS_DEBUG_FIREWALL_MODE=firewall)
    container = start(pod).await_ready()
    assert_reaches(client, pod.ipv4, target)
    with server.open_socket(server.ipv4) as listener:
        listener.bind((server.ipv4, PORT))
        listener.listen()
        with pod.connect(server.ipv4, PORT) as near, listener.accept()[0] as far:
            pod.sh("conntrack -F")
            far.sendall(b"news")
            assert near.recv(4) == b"news"
    pod.sh("conntrack -F")
    lab.control.edit(pod.device, Name="renamed")  # It comes by the control connection.
    eventually(lambda: pod.secret["device_fqdn"].startswith("renamed."), 10)
    assert_reaches(client, pod.ipv4, target)
    assert container.status()["forwards"][0]["packets"] > 0
    assert "changed our firewall rules" not in container.log


@pytest.mark.parametrize(
    ("rule", "is_named"),
    [
        ("-A FORWARD -m state --state RELATED,ESTABLISHED -j ACCEPT", True),
        ("-A FORWARD -i br-0123456789ab -j OPEN", True),
        ("-A FORWARD -j LOOP", True),
        ("-A FORWARD -m conntrack --ctstate NEW,ESTABLISHED -j ACCEPT", False),
        ("-A FORWARD -m conntrack ! --ctstate INVALID -j ACCEPT", False),
        ("-A FORWARD ! -i docker0 -j ACCEPT", False),
        ("-A FORWARD -s 100.64.0.0/10 -g OPEN", False),
    ],
)
def test_a_legacy_rule_that_might_accept_our_traffic_gets_the_benefit_of_the_doubt(rule, is_named):
    chains = parse_save(4, f"*filter\n:FORWARD DROP [0:0]\n-A OPEN -j ACCEPT\n-A LOOP -j LOOP\n{rule}\n")
    assert bool(forward_policies(chains, {4}, "tailscale0")) == is_named
    assert not forward_policies(chains, {6}, "tailscale0")


@pytest.mark.parametrize(
    ("rule", "is_named"),
    [
        ("ct state established,related accept", True),
        ('iifname "podman0" accept', True),
        ("ct state new accept", False),
        ("ct state != invalid accept", False),
        ('iifname != "docker0" accept', False),
        ("iifname vmap @zones", False),
    ],
)
def test_so_does_one_of_nftables(rule, is_named):
    hook = "type filter hook forward priority 0; policy drop;"
    chains = parse_nft(f"table inet host {{\n\tchain through {{\n\t\t{hook}\n\t\t{rule}\n\t}}\n}}")
    assert bool(forward_policies(chains, {6}, "tailscale0")) == is_named


@given(st.integers(0x63F00000, 0x64900000), st.integers(0, 32))
def test_the_tailnets_range_is_judged_as_the_standard_library_does(number, bits):
    route = ipaddress.ip_network((number, bits), strict=False)
    assert overlaps_tailnet(str(route)) == route.subnet_of(ipaddress.ip_network("100.64.0.0/10"))
