"""Traffic goes only where it is meant to: a peer gets what was offered, and a forward ends with its target."""

import json
import socket
from contextlib import ExitStack

import pytest

from tests.lab import parts
from tests.lab.container import CONTROL
from tests.lab.internet import Wire, isolate
from tests.lab.names import DnsServer
from tests.lab.tailnet import AUTH_KEY, DOMAIN, map_only_peer
from tests.lab.traffic import PORT, Backend, assert_reaches, both_ends, request, tcp_name
from tests.lab.world import BRIDGE4
from tests.support.configs import egress_entry, ingress_entry
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

PROXY_PORT = 1055
BOTH_PROXIES = {"TS_SOCKS5_SERVER": "localhost:1055", "TS_OUTBOUND_HTTP_PROXY_LISTEN": "localhost:1055"}


def through_http_proxy(network, proxy, target):
    return request(network, proxy, PROXY_PORT, f"http://{target}:{PORT}/").text


def speaks_socks(network, proxy):
    with network.connect(proxy, PROXY_PORT) as connection:
        connection.sendall(b"\5\1\0\r\n\r\n")
        return connection.recv(2) == b"\5\0"


def test_under_tailscales_entrypoint_a_peer_reaches_the_cluster_through_a_loopback_proxy(lab):
    cluster, peer, pod = lab.backend("cluster"), lab.node(), lab.sidecar(version=parts.NEW, **BOTH_PROXIES)
    pod.start(pod.upstream)
    eventually(lambda: through_http_proxy(peer, pod.device.ipv4, cluster.ipv4) == "cluster")
    assert speaks_socks(peer, pod.device.ipv4)


@pytest.mark.parametrize(
    "serving",
    [
        {"TS_TAILSCALED_EXTRA_ARGS": "--state=mem:"},
        {"CONTAINERBOOT_SERVE": "tcp:80=8080"},
        {"TS_SERVE_CONFIG": json.dumps({"TCP": {"80": {"TCPForward": "127.0.0.1:8080"}}})},
    ],
    ids=["a job", "words", "a file"],
)
def test_no_peer_can_use_a_loopback_proxy_and_the_app_still_can(lab, version, serving):
    cluster, peer = lab.backend("cluster"), lab.node("db")
    pod = lab.sidecar(version=version, TS_DEBUG_ADDR_PORT="127.0.0.1:9001", **BOTH_PROXIES, **serving)
    lab.own(Backend(pod, "app", ["127.0.0.1"]))
    container = pod.start(*hurried("lab closed ports")).await_ready()
    eventually(lambda: through_http_proxy(pod, "127.0.0.1", peer.device.ipv4) == "db")

    def is_closed():
        return all(
            through_http_proxy(peer, address, cluster.ipv4) != "cluster"
            and not speaks_socks(peer, address)
            and request(peer, address, 9001, "/debug/pprof/").status == 404
            for address in pod.device.addresses
        )

    eventually(lambda: tcp_name(peer, pod.device.ipv4) == "app")
    assert is_closed()
    container.tailscale("serve", "status")
    container.tailscale("serve", "reset")
    eventually(is_closed)


def test_a_closed_port_opens_with_its_setting_and_one_that_is_served_or_on_every_address_stays_offered(lab):
    cluster, peer, pod = lab.backend("cluster"), lab.node(), lab.sidecar(version=parts.NEW)
    for env in (
        {"TS_OUTBOUND_HTTP_PROXY_LISTEN": ":1055"},
        BOTH_PROXIES | {"CONTAINERBOOT_SERVE": "tcp:1055=1055"},
    ):
        assert pod.start(env=BOTH_PROXIES).await_ready().stop() == 0
        container = pod.start(env=env).await_ready()
        eventually(lambda: through_http_proxy(peer, pod.device.ipv4, cluster.ipv4) == "cluster")
        container.stop()
    container = pod.start().await_ready()
    eventually(lambda: container.serve_config == {})


def test_a_loopback_proxy_that_a_locked_config_leaves_open_is_named(lab):
    pod = lab.pod("node", parts.NEW).use_config_file(AuthKey=AUTH_KEY)
    pod.configure(Locked=True)
    container = pod.start(env=BOTH_PROXIES | {"TS_ENABLE_HEALTH_CHECK": "true"})
    eventually(lambda: "Peers can use tailscaled's proxy" in container.get("/readyz").text)
    pod.configure(Locked=False)
    container.await_ready()


@pytest.mark.parametrize("userspace", ["true", "false"], ids=["userspace", "kernel"])
def test_a_peer_gets_the_status_code_and_metrics_but_no_reason_and_no_debug_page(lab, userspace):
    """Under Tailscale's entrypoint it gets /metrics and the debug pages."""
    peer, neighbour = lab.node(), lab.host()
    listeners = {"TS_ENABLE_METRICS": "true", "TS_DEBUG_ADDR_PORT": "127.0.0.1:9001"}
    pod = lab.sidecar(
        version=parts.NEW, TS_USERSPACE=userspace, TS_SERVE_CONFIG="/config/secret-name.json", **listeners
    )
    pod.volume("/config").put("secret-name.json", "{")
    pod.start().await_log("cannot be used")
    for address in pod.device.addresses:
        eventually(lambda address=address: request(peer, address, 9002, "/healthz").text == "ok")
        for path in ("/readyz", "/readyz?probe"):
            reply = request(peer, address, 9002, path)
            assert (reply.status, reply.text) == (503, "not ok\n")
        assert request(peer, address, 9002, "/debug/pprof/cmdline").status == 403
        assert "containerboot_ready 0" in request(peer, address, 9002, "/metrics", timeout=10).text
    for network, address in ((pod, "127.0.0.1"), (pod, "::1"), (pod, pod.ipv4), (neighbour, pod.ipv4)):
        assert "secret-name.json" in request(network, address, 9002, "/readyz").text
        assert "tailscaled" in request(network, address, 9002, "/debug/pprof/cmdline").text


def test_a_peer_that_comes_by_a_subnet_route_in_userspace_mode_gets_no_reason_either(lab):
    peer, pod = lab.node(), lab.sidecar(version=parts.NEW, TS_ROUTES="10.88.0.1/32", TS_SERVE_CONFIG="/absent/a.json")
    pod.sh("ip addr add 10.88.0.1/32 dev eth0")
    pod.start()
    lab.control.approve_routes(pod.device, ["10.88.0.1/32"])
    assert eventually(lambda: request(peer, "10.88.0.1", 9002, "/readyz")).text == "not ok\n"


def test_a_forward_and_its_connections_end_with_the_target_whose_address_another_device_gets(lab, stack):
    """Under Tailscale's entrypoint the other device gets the traffic."""
    client, db = lab.host(), lab.node("db")
    pod = lab.proxy(version=stack[0], TS_DEBUG_FIREWALL_MODE=stack[1], TS_TAILNET_TARGET_FQDN=f"db.{DOMAIN}")
    container = pod.start().await_ready()
    assert_reaches(client, pod.ipv4, db)
    device = db.device
    with ExitStack() as held:
        near, _ = both_ends(held, client, (pod.ipv4, 7000), db, (device.ipv4, 7000))
        lab.control.edit(device, Name="another")  # To the proxy, db is gone and another device has its address.
        container.await_log("Ended ")
        near.sendall(b"for db alone")
        with pytest.raises(ConnectionResetError):
            near.recv(1)
    with pytest.raises(ConnectionRefusedError):
        tcp_name(client, pod.ipv4)
    assert "is not found" in container.get("/readyz").text and not pod.mentions(device.ipv4)

    lab.control.edit(device, Name="db")
    assert_reaches(client, pod.ipv4, db)
    container.await_ready().kill()
    lab.control.forget(device)
    pod.run().await_log("is not found")
    assert not pod.mentions(device.ipv4)


def test_an_external_name_that_moves_is_followed_within_a_minute(lab):
    """Tailscale's entrypoint takes up to ten."""
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod = lab.proxy(version=parts.NEW, TS_EXPERIMENTAL_DEST_DNS_NAME="db.example")
    pod.name_host("db.example", first.ipv4)
    pod.start()
    assert_reaches(client, pod.device.ipv4, first)
    pod.name_host("db.example", second.ipv4)
    eventually(lambda: tcp_name(client, pod.device.ipv4) == "second", 60, 0.5)


def test_the_forward_of_a_name_outlives_an_outage_of_dns_and_ends_when_dns_denies_the_name(lab):
    """Under Tailscale's entrypoint an ExternalName's old address keeps the traffic."""
    web, game = lab.backend("web"), lab.backend("game")
    env = {"TS_EXPERIMENTAL_DEST_DNS_NAME": "web.example", "CONTAINERBOOT_SERVE": "udp:27015=game:8080"}
    pod = lab.sidecar(version=parts.NEW, TS_USERSPACE="false", **env)
    pod.name_host("web.example", web.ipv4)
    pod.name_host("game", game.ipv4)
    container = pod.start(*hurried("lab names")).await_ready()
    pod.name_host("web.example")
    pod.name_host("game")
    container.await_log("does not resolve", times=2)
    throughout(lambda: pod.mentions(web.ipv4) and pod.mentions(game.ipv4), 4)
    lab.own(DnsServer(pod, "127.0.0.1"))
    eventually(lambda: not (pod.mentions(web.ipv4) or pod.mentions(game.ipv4)))
    assert container.get("/readyz").status == 503


@pytest.mark.parametrize("kind", ["ingress", "egress"])
def test_in_a_hosts_network_a_connection_survives_a_restart_of_the_container_and_leaks_nothing_meanwhile(
    lab, firewall, kind
):
    """The forwards end at a stop, and that must not cost what worked under Tailscale's entrypoint."""
    host, node = lab.host(), lab.node()
    target = {"TS_DEST_IP": host.ipv4} if kind == "ingress" else {"TS_TAILNET_TARGET_IP": node.device.ipv4}
    pod = lab.sidecar(version=parts.NEW, TS_USERSPACE="false", TS_DEBUG_FIREWALL_MODE=firewall, **target)
    pod.sh("ip link add docker0 type bridge")
    container = pod.start().await_ready()
    with ExitStack() as held:
        if kind == "ingress":
            far, near = both_ends(held, node, (pod.device.ipv4, 7000), host, (host.ipv4, 7000))
        else:
            near, far = both_ends(held, host, (pod.ipv4, 7000), node, (node.device.ipv4, 7000))
        wire = lab.own(Wire(pod, lambda frame: frame[30:34] == socket.inet_aton(node.device.ipv4)))
        assert container.stop() == 0
        assert "DNAT --to" not in str(pod.rules()) and " dnat ip" not in str(pod.rules())
        near.sendall(b"meanwhile")
        pod.start()
        far.settimeout(30)
        assert far.recv(9) == b"meanwhile"
    assert kind == "ingress" or wire.leaks == []


def advertise(lab, *routes):
    lab.control.call("peers", [map_only_peer(1, "office", ["100.80.0.1"], routes)])


def await_route(pod, route):
    eventually(lambda: route in pod.sh("ip route show table 52"))


def test_an_egress_replica_answers_its_clients_and_reaches_the_api_server_under_a_route_for_the_cluster(lab, stack):
    """Under Tailscale's entrypoint the replies and the calls go into the tunnel."""
    client, router = lab.host(), lab.node("router", "--advertise-routes=10.88.0.0/24", serves=["10.88.0.5"])
    lab.control.approve_routes(router.device, ["10.88.0.0/24"])
    advertise(lab, "10.42.0.0/16", "fd00:42::/64")
    pod = lab.egress_replica(version=stack[0], TS_DEBUG_FIREWALL_MODE=stack[1])
    isolate(pod)  # As under Calico: no subnet of its own tells where the clients are.
    pod.sh("sysctl -w net.ipv4.conf.all.rp_filter=1")
    lab.world.sh("sysctl -w net.ipv4.ip_forward=1")
    lab.cleanup.callback(lab.world.sh, "sysctl -w net.ipv4.ip_forward=0")
    pod.configure(AcceptRoutes=True)
    pod.proxies.put("egress-services", {"db": egress_entry(10000, ip="10.88.0.5")})
    container = pod.start(*hurried("lab own routes")).await_ready()
    await_route(pod, "10.42.0.0/16")
    assert_reaches(client, pod.ipv4, router, 10000)
    assert [request(client, address, 9002, "/healthz").status for address in (pod.ipv4, pod.ipv6)] == [200, 200]

    pod.sh("while ip rule delete priority 5262; do :; done")
    assert_reaches(client, pod.ipv4, router, 10000)
    pod.proxies.put("egress-services", {"web": egress_entry(10001, ip="10.88.0.5")})
    eventually(lambda: "web" in pod.secret["egress-services"])
    assert container.await_ready().stop() == 0
    assert "526" not in pod.sh("ip rule; ip -6 rule")


def test_an_ingress_replica_reaches_its_backend_under_a_route_for_the_clusters_services(lab):
    backend, client = lab.host(), lab.node()
    client.daemon.tailscale("set", "--accept-routes=false")
    backend.sh("ip addr add 10.43.0.30/32 dev eth0")
    lab.own(Backend(backend, backend.name, ["10.43.0.30"]))
    pod = lab.ingress_replica(version=parts.NEW)
    pod.sh(f"ip route add 10.43.0.0/16 via {backend.ipv4}")
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry(("100.100.9.9", "10.43.0.30"))})
    container = pod.start().await_ready()
    lab.control.approve_routes(pod.device, services={"svc:db": ["100.100.9.9"]})
    advertise(lab, "10.43.0.0/16")
    pod.configure(AcceptRoutes=True)
    await_route(pod, "10.43.0.0/16")
    assert_reaches(client, "100.100.9.9", backend)
    container.await_ready()


def test_a_narrower_route_still_goes_to_its_peer_and_an_exit_node_still_takes_everything(lab):
    neighbour = lab.backend("neighbour")
    router = lab.node("router", "--advertise-routes=10.42.200.0/24", "--advertise-exit-node", serves=["10.42.200.5"])
    lab.control.approve_routes(router.device, ["10.42.200.0/24", "0.0.0.0/0", "::/0"])
    advertise(lab, "10.42.0.0/16")
    pod = lab.sidecar(version=parts.NEW, TS_USERSPACE="false", extra_args="--accept-routes")
    container = pod.start().await_ready()
    await_route(pod, "10.42.0.0/16")
    assert_reaches(pod, "10.42.200.5", router)
    assert_reaches(pod, neighbour.ipv4, neighbour)

    container.kill()
    pod.start(env={"TS_EXTRA_ARGS": f"{pod.login_server} --accept-routes --exit-node=router"})
    eventually(lambda: "tailscale0" in pod.sh(f"ip route get 198.18.0.1 from {pod.ipv4}"))


def test_on_a_hosts_network_the_route_is_named_and_no_rule_is_written(lab):
    lab.node("first").daemon.kill()  # The control server wants one real node before any other.
    pod = lab.sidecar(version=parts.NEW, TS_USERSPACE="false", extra_args="--accept-routes")
    pod.sh("ip link add docker0 type bridge")
    advertise(lab, "10.88.0.0/24")
    container = pod.start(*hurried("lab own routes")).await_ready()
    advertise(lab, "10.88.0.0/24", "10.42.0.0/16")
    eventually(lambda: f"The accepted route 10.42.0.0/16, of office.{DOMAIN}" in container.get("/readyz").text)
    assert container.exec(CONTROL, "status").returncode == 1 and "526" not in pod.sh("ip rule")
    pod.sh(f"ip rule add priority 2500 to {BRIDGE4}/16 lookup main")
    container.await_ready()


@pytest.mark.parametrize(
    "key", ["hskey-auth-AbCdEfGhIjKl-" + "x_Y-" * 16, "0123456789abcdef" * 3], ids=["v0.28", "older"]
)
def test_a_headscale_key_where_a_files_name_belongs_is_in_no_log(sandbox, key):
    sandbox.sidecar(TS_AUTHKEY=None)
    for env in ({"TS_AUTHKEY_FILE": key}, {"TS_AUTHKEY": f"file:{key}"}, {"TS_CLIENT_SECRET_FILE": f"file:{key}"}):
        entrypoint = sandbox.run(**env)
        assert entrypoint.wait() == 1
        told = entrypoint.log + sandbox.command("check", **env).stdout + str(sandbox.programs.calls)
        assert key[-20:] not in told + sandbox.kernel.path("/dev/termination-log").read_text()
