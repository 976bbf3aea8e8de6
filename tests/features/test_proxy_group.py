"""The egress ProxyGroup's preStop hook."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from threading import Thread

import pytest

from tests.lab.traffic import request
from tests.support.configs import egress_entry
from tests.support.waiting import eventually, throughout

HOOK = "/internal-egress-services-preshutdown"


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


def test_the_pre_shutdown_hook_waits_on_the_last_good_services_until_traffic_goes_elsewhere(lab):
    pod = lab.egress_replica()
    container = pod.start()
    assert container.get(HOOK).text == "safe to terminate"
    routing = lab.own(Routing(lab, pod.ipv4))
    services = {"db": egress_entry(10001, ip="100.80.0.1", health_url=routing.url)}
    for files, status in (
        ({"egress-services": "{}"}, 200),
        ({"egress-services": "{"}, 200),  # The last good file has no services.
        ({"egress-services": services, "hep-pings": "x"}, 500),
    ):
        pod.proxies.set(files)
        assert container.get(HOOK).status == status
    pod.proxies.set({"egress-services": services, "hep-pings": "6"})
    container.await_ready()
    pod.proxies.put("egress-services", json.dumps(services)[:30])  # Cut short, so the hook has only the last good one.
    container.await_log("line 1, column 31")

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
