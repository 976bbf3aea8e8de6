"""The HTTP routes and the metrics."""

from prometheus_client.parser import text_string_to_metric_families

from tests.fakes.entrypoint import soon
from tests.fakes.serving import Answer


def test_each_route_answers_only_its_methods_and_only_when_it_is_on(sandbox):
    entrypoint = sandbox.sidecar(TS_ENABLE_METRICS=None, POD_IPS="10.42.0.7,fd00:42::7").start().await_ready()
    healthy = entrypoint.get("/healthz?probe=1")
    assert (healthy.text, healthy.headers["Pod-IPv4"], healthy.headers["Pod-IPv6"]) == ("ok", "10.42.0.7", "fd00:42::7")
    assert entrypoint.get("/healthz", "HEAD")[::2] == (200, b"")
    refused = entrypoint.get("/healthz", "POST")
    assert (refused.status, refused.headers["Allow"]) == (405, "GET, HEAD")
    for path in ("/", "/metrics", "/debug/pprof/", "/internal-egress-services-preshutdown"):
        assert entrypoint.get(path).status == 404

    with sandbox.tailscaled.daemon.lock:
        sandbox.tailscaled.daemon.edit_prefs({"WantRunning": False})
    entrypoint.await_answer("/healthz", 503, "tailscale down")


def test_healthz_answers_while_the_daemon_is_busy(sandbox):
    entrypoint = sandbox.sidecar().start()
    with sandbox.tailscaled.daemon.lock, entrypoint.connect() as scrape:
        scrape.sendall(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")
        soon(lambda: "GET usermetrics" in sandbox.tailscaled.requests)
        assert entrypoint.get("/healthz").status == 200


def test_a_bad_request_gets_a_clear_refusal(sandbox):
    entrypoint = sandbox.sidecar().start()
    start = b"POST /healthz HTTP/1.1\r\nHost: x\r\n"
    for data, status in (
        (start + b"Big: " + b"x" * 20_000 + b"\r\n\r\n", 431),
        (start + b"Content-Length: 2000000\r\n\r\n", 413),
        (b"\x16\x03\x01 not http\r\n\r\n", 400),
    ):
        with entrypoint.connect() as connection:
            connection.sendall(data)
            assert connection.recv(12) == b"HTTP/1.1 %d" % status
    assert entrypoint.get("/healthz").status == 200


def test_metrics_hold_the_daemons_series_and_then_ours(sandbox):
    entrypoint = sandbox.sidecar(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30", TS_ROUTES="10.9.0.0/24").start()
    first, *ours = text_string_to_metric_families(entrypoint.await_ready().get("/metrics").text)
    assert (first.name, first.samples[0].value) == ("tailscaled_advertised_routes", 1)
    assert {family.name.partition("_")[0] for family in ours} == {"containerboot"}
    expected = {"healthy": 1, "ready": 1, "waiting": 0, "forward_rules": 1, 'apply_total{applier="firewall"}': 1}
    assert {name: entrypoint.metric(name) for name in expected} == expected


def test_debug_requests_are_relayed_to_the_daemons_listener(sandbox):
    listener = sandbox.web_server(lambda request: Answer(418, f"{request.method} {request.path} {request.query}"))
    entrypoint = sandbox.sidecar(TS_DEBUG_ADDR_PORT=listener).start()
    assert f"--debug={listener}" in sandbox.tailscaled.call.arguments
    reply = entrypoint.get("/debug/pprof/heap?gc=1", "POST")
    assert (reply.status, reply.text) == (418, "POST /debug/pprof/heap {'gc': '1'}")
