"""CONTAINERBOOT_SERVE and the get-config format, with real traffic from a second node."""

import json
from functools import partial
from types import SimpleNamespace

import pytest

from tests.lab import parts, traffic
from tests.lab.acme import CertificateAuthority
from tests.lab.container import CONTROL
from tests.lab.tailnet import DOMAIN
from tests.lab.tls_server import TlsServer
from tests.lab.traffic import Backend, Page, ask, request, tcp_name, udp_flow, udp_name
from tests.lab.world import BRIDGE4
from tests.support.waiting import eventually

OWN, WIKI = f"sidecar.{DOMAIN}", f"wiki.{DOMAIN}"
SERVICES = {"svc:wiki": ["100.100.9.1"], "svc:db": ["100.100.9.2"]}


def self_signed_app(lab):
    """Its port, on the bridge."""
    certificate, key, port = lab.directory / "app.crt", lab.directory / "app.key", 30_000 + lab.world.number()
    lab.world.sh(f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=app -keyout {key} -out {certificate}")
    lab.own(TlsServer(lab.world, port, certificate, key, partial(Page, server=SimpleNamespace(name="secure"))))
    return port


@pytest.mark.parametrize(("version", "userspace"), [(parts.OLD, "true"), (parts.NEW, "false")])
def test_each_form_carries_traffic_and_certificates_come_before_any_visitor(lab, version, userspace):
    ca, client, secure_port = lab.own(CertificateAuthority(lab)), lab.node(), self_signed_app(lab)
    words = [
        *("8080", "/api=api:8080", "/app=app:8080", f"/secure=https+insecure://secure:{secure_port}"),
        *("http:80=8080", "http:80/api=api:8080", "https:8443=8080", "tcp:5432=db:8080", "tls:993=8080"),
        *("svc:wiki=8080", "svc:db:tcp:5432=db:8080"),
    ]
    pod = lab.sidecar(version=version, TS_USERSPACE=userspace, CONTAINERBOOT_SERVE=" ".join(words), **ca.env)
    lab.own(Backend(pod, "local", ["127.0.0.1"]))
    for name in ("api", "app", "db"):
        pod.name_host(name, lab.backend(name).ipv4)
    pod.name_host("secure", BRIDGE4)
    lab.control.call("dns", {"CertDomains": [WIKI]})
    container, address = pod.start().await_ready(), pod.device.ipv4
    assert ca.orders.keys() == {OWN, WIKI}
    assert container.advertised == sorted(SERVICES)
    lab.control.approve_routes(pod.device, services=SERVICES)

    eventually(lambda: ca.fetch(client, address, OWN) == "local")
    assert [ca.fetch(client, address, OWN, path=f"/{name}") for name in ("api", "app", "secure")] == [
        "api",
        "app",
        "secure",
    ]
    assert [request(client, address, 80, path, headers={"Host": OWN}).text for path in ("/", "/api")] == [
        "local",
        "api",
    ]
    assert [ca.fetch(client, address, OWN, port) for port in (8443, 993)] == ["local"] * 2
    assert tcp_name(client, address, 5432) == "db"
    eventually(lambda: ca.fetch(client, "100.100.9.1", WIKI) == "local")
    eventually(lambda: tcp_name(client, "100.100.9.2", 5432) == "db")
    assert "AllowFunnel" not in container.serve_config
    assert [each["up"] for each in container.status()["backends"]] == [True] * 11


@pytest.mark.parametrize("state", ["directory", "Secret"])
def test_what_it_set_goes_with_it_and_what_a_person_set_stays(lab, version, state):
    pod = lab.sidecar(version=version, CONTAINERBOOT_DRAIN="0", **lab.own(CertificateAuthority(lab)).env)
    if state == "Secret":
        pod.join_cluster()
    container = pod.start()
    container.tailscale("serve", "--bg", "--tcp=2222", "22")
    by_hand = container.serve_config
    container.stop()

    container = pod.start(env={"CONTAINERBOOT_SERVE": "funnel=8080 svc:db:tcp:5432=5432"}).await_log("Now advertising")
    assert container.serve_config["AllowFunnel"] == {f"{OWN}:443": True}
    assert container.serve_config["TCP"].keys() == {"443", "2222"}
    assert container.status()["public"] == [f"{OWN}:443/"]
    container.kill()

    container = pod.start(env={"TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT": "true"})
    eventually(lambda: (container.serve_config, container.advertised) == (by_hand, []))
    names = pod.secret.read if state == "Secret" else lambda: [path.name for path in pod.state.iterdir()]
    eventually(lambda: not {"containerboot_serve", "containerboot-serve.json"} & set(names()))
    container.await_ready()


def test_https_in_a_tailnet_without_it_is_a_trouble_until_it_is_turned_on(lab):
    lab.control.policy(NoHTTPS=True)
    pod = lab.sidecar(CONTAINERBOOT_SERVE="8080", **lab.own(CertificateAuthority(lab)).env)
    container = pod.start()
    eventually(lambda: "write http:80=8080 to do without" in container.get("/readyz").text)
    assert container.serve_config == {}
    lab.control.policy()
    assert container.await_ready().serve_config["TCP"] == {"443": {"HTTPS": True}}


def test_a_target_that_is_this_node_is_named(lab):
    pod = lab.sidecar(CONTAINERBOOT_SERVE="http:80=app:3000")
    pod.name_host("app", pod.ipv4)
    container = pod.start().await_log("resolves to this node itself, being this container's host name").await_ready()
    assert "write http:80=3000" in container.log
    pod.name_host("app", pod.device.ipv4)
    container.daemon.kill()
    eventually(lambda: "app resolves to this node itself, being its tailnet name" in container.get("/readyz").text)
    pod.name_host("app", lab.host().ipv4)
    assert "target" not in [each["kind"] for each in container.await_ready().status()["notices"]]


def test_udp_follows_a_container_that_is_made_again(lab, stack):
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    words = "udp:27015=game:8080 udp:53=8080"
    pod = lab.sidecar(
        version=stack[0], TS_USERSPACE="false", TS_DEBUG_FIREWALL_MODE=stack[1], CONTAINERBOOT_SERVE=words
    )
    container, device = pod.start(), pod.device
    assert container.get("/healthz").status == 200  # The game may be waiting for that.
    eventually(lambda: "game does not resolve" in container.get("/readyz").text)
    pod.name_host("game", first.ipv4, first.ipv6)
    eventually(lambda: device.ipv4 in pod.sh("ip addr"))
    lab.own(Backend(pod, "local", [device.ipv4]))
    eventually(lambda: udp_name(client, device.ipv4, 53) == "local")
    eventually(lambda: udp_name(client, device.ipv6, 27015) == "first")

    with udp_flow(client, device.ipv4, 27015) as flow:
        eventually(lambda: ask(flow) == "first")
        pod.name_host("game", second.ipv4)
        eventually(lambda: ask(flow) == "second", 10)
    with pytest.raises(ConnectionRefusedError):
        traffic.tcp_name(client, device.ipv4, 27015)
    container.await_ready()


def test_the_get_config_format_means_what_it_means_to_the_cli(lab):
    endpoints = {
        "tcp:80": "http://localhost:8080",
        "tcp:8443": "https://localhost:8443",
        "tcp:100-102": "tcp://localhost:200-202",
    }
    services = {"svc:wiki": {"endpoints": endpoints}, "svc:db": {"endpoints": {"*": "TUN"}, "advertised": False}}
    pod, client = lab.sidecar(version=parts.NEW, TS_SERVE_CONFIG="/etc/serve/s.json"), lab.node()
    pod.volume("/etc/serve").put("s.json", {"version": "0.0.1", "services": services})
    lab.own(Backend(pod, "local", ["127.0.0.1"]))
    container = pod.start().await_log("Now advertising")
    lab.control.approve_routes(pod.device, services=SERVICES)
    eventually(lambda: tcp_name(client, "100.100.9.1", 80, WIKI) == "local")

    ours = container.serve_config, container.advertised
    container.tailscale("serve", "reset")
    container.tailscale("serve", "set-config", "--all", "/etc/serve/s.json")
    assert ours == (container.serve_config, ["svc:wiki"]) == (container.serve_config, container.advertised)
    assert json.loads(container.exec(CONTROL, "check", "--json").stdout)["warnings"] == []


def test_a_plain_http_word_warns_that_it_needs_the_nodes_name_and_its_advice_works(lab, version):
    client, pod = lab.node(), lab.sidecar(version=version, CONTAINERBOOT_SERVE="http:80=8080 tcp:81=8080")
    lab.own(Backend(pod, "local", ["127.0.0.1"]))
    container = pod.start().await_ready()
    assert "only to requests for this node's tailnet name" in container.log and "tcp:80=HOST:PORT" in container.log
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80, OWN) == "local")
    for host in (pod.device.ipv4, "alias.example"):
        assert request(client, pod.device.ipv4, 80, headers={"Host": host}).status == 404
        assert tcp_name(client, pod.device.ipv4, 81, host) == "local"


def test_a_client_reaches_a_service_without_accepting_routes(lab, version):
    backend, client = lab.backend(), lab.node(version=version)
    client.daemon.tailscale("set", "--accept-routes=false")
    pod = lab.sidecar(CONTAINERBOOT_SERVE=f"svc:db:tcp:80={backend.ipv4}:8080")
    pod.start()
    lab.control.approve_routes(pod.device, services={"svc:db": SERVICES["svc:db"]})
    eventually(lambda: tcp_name(client, SERVICES["svc:db"][0], 80) == "backend")
    assert not client.daemon.prefs["RouteAll"]
