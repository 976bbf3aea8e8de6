"""The HTTP routes of a running entrypoint."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from threading import Thread

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.traffic import request
from tests.support.configs import egress_entry
from tests.support.waiting import eventually, throughout

HOOK = "/internal-egress-services-preshutdown"


def raw(pod, data):
    with pod.connect("127.0.0.1", 9002, timeout=15) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def test_routes_methods_and_both_families(lab):
    pod = lab.sidecar()
    container = pod.start()
    for address in (pod.ipv4, pod.ipv6):
        assert request(lab.world, address, 9002, "/healthz?x=1").text == "ok"
    assert [container.get(path).status for path in ("/metrics", "/debug/", HOOK, "/")] == [404] * 4
    assert request(pod, "127.0.0.1", 9002, "/healthz", "POST").status == 405
    head = raw(pod, b"HEAD /healthz HTTP/1.0\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200 OK")
    assert head.endswith(b"\r\n\r\n")


@pytest.mark.parametrize(("value", "from_outside"), [(":9100", True), ("localhost:9100", False)])
def test_s8_it_listens_where_people_say(lab, value, from_outside):
    pod = lab.sidecar(TS_LOCAL_ADDR_PORT=value)
    assert pod.start().get("/healthz", 9100).status == 200
    with lab.world.open_socket(pod.ipv4) as outsider:
        assert (outsider.connect_ex((pod.ipv4, 9100)) == 0) == from_outside


def test_the_older_listener_has_only_healthz(lab):
    env = {"TS_ENABLE_HEALTH_CHECK": None, "TS_HEALTHCHECK_ADDR_PORT": "0.0.0.0:9100", "TS_ENABLE_METRICS": "true"}
    container = lab.sidecar(**env).start()
    assert [container.get(path, 9100).status for path in ("/healthz", "/metrics")] == [200, 404]
    assert [container.get(path, 9002).status for path in ("/healthz", "/metrics")] == [404, 200]
    assert "deprecated" in container.log


@pytest.mark.parametrize("family", [4, 6])
def test_metrics_and_debug_as_the_operator_sets_them_up(lab, version, family):
    pod = lab.proxy(version=version, TS_DEST_IP="10.43.0.30", TS_ENABLE_METRICS="true")
    address = pod.address(family)
    listeners = {"TS_LOCAL_ADDR_PORT": f"{address}:9002", "TS_DEBUG_ADDR_PORT": f"{address}:9001"}
    container = pod.start(env=listeners | {"TS_TAILSCALED_EXTRA_ARGS": f"--debug={address}:9001"})
    container.daemon.kill()
    container.await_log("Startup complete", times=2)

    families = text_string_to_metric_families(request(lab.world, address, 9002, "/metrics").text)
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert ("tailscaled_advertised_routes",) in samples
    assert [samples[f"containerboot_{name}",] for name in ("ready", "forward_rules", "daemon_restarts_total")] == [
        1,
        1,
        1,
    ]
    assert samples["containerboot_apply_total", "firewall"] == 2
    assert samples["containerboot_apply_seconds_total", "secret"] > 0
    assert "goroutine profile" in request(lab.world, address, 9002, "/debug/pprof/goroutine?debug=1").text


def test_requests_past_the_limits_get_a_clear_refusal(lab):
    pod = lab.sidecar()
    container = pod.start()
    start = b"POST /healthz HTTP/1.1\r\nHost: x\r\n"
    chunks = b"Transfer-Encoding: chunked\r\n\r\n" + (b"10000\r\n" + b"x" * 0x10000 + b"\r\n") * 17
    for data, status in (
        (start + b"Big: " + b"x" * 20_000 + b"\r\n\r\n", 431),
        (start + b"Big: " + b"x" * 200_000, 431),
        (start + b"Content-Length: 2000000\r\n\r\n", 413),
        (start + chunks, 413),
        (b"\x16\x03\x01 not http\r\n\r\n", 400),
        (start, 408),
    ):
        assert raw(pod, data).startswith(b"HTTP/1.1 %d" % status)
    assert container.get("/healthz").status == 200
    assert "Traceback" not in container.log


def test_silent_clients_are_turned_out_and_never_keep_healthz_waiting(lab):
    pod = lab.sidecar()
    container = pod.start()
    with ExitStack() as stack:
        silent = [stack.enter_context(pod.connect("127.0.0.1", 9002)) for _ in range(600)]
        silent[-1].sendall(b"GET /hea")
        assert container.get("/healthz").status == 200
        assert b"more than 256 connections" in silent[0].recv(1000)
        eventually(lambda: container.supervisor.num_fds() < 300, 5)


class HealthService(BaseHTTPRequestHandler):
    """Stands in for the ClusterIP in front of the replicas' /healthz."""

    def do_GET(self):
        self.server.answers.append(self.server.routes_to)
        self.send_response(200)
        self.send_header("Pod-IPv4", self.server.answers[-1])
        self.end_headers()

    def log_message(self, *args):
        pass


class Routing:
    def __init__(self, lab, routes_to):
        self.routes_to, self.answers = routes_to, []
        host = lab.host()
        self.url = f"http://{host.ipv4}:9002/healthz"
        self._listener = host.open_socket(host.ipv4)
        self._listener.bind((host.ipv4, 9002))
        self._listener.listen()
        Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            try:
                connection, client = self._listener.accept()
            except OSError:
                return
            with connection:
                HealthService(connection, client, self)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def test_the_pre_shutdown_hook_waits_until_traffic_goes_elsewhere(lab):
    pod = lab.egress_replica()
    container = pod.start()
    assert container.get(HOOK).text == "safe to terminate"
    routing = lab.own(Routing(lab, pod.ipv4))
    services = {"db": egress_entry(10001, ip="100.80.0.1", health_url=routing.url)}
    for files, status in (
        ({"egress-services": "{}"}, 200),
        ({"egress-services": "{"}, 500),
        ({"egress-services": services, "hep-pings": "x"}, 500),
    ):
        pod.proxies.set(files)
        assert container.get(HOOK).status == status
    pod.proxies.set({"egress-services": services, "hep-pings": "6"})

    with pytest.raises(TimeoutError):
        request(pod, "127.0.0.1", 9002, HOOK, timeout=0.5)
    throughout(lambda: len(routing.answers) <= 2, 3)  # The caller left, so the pings stopped.

    with ThreadPoolExecutor() as pool:
        hook = pool.submit(request, pod, "127.0.0.1", 9002, HOOK, timeout=60)
        eventually(lambda: len(routing.answers) >= 4)
        routing.routes_to = "10.42.99.99"
        throughout(lambda: not hook.done() and container.get("/healthz").status == 200, 9)
        assert (hook.result().status, hook.result().body) == (200, b"")
    assert routing.answers.count("10.42.99.99") == 6
