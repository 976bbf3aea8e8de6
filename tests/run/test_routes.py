"""The HTTP routes of a running entrypoint."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.traffic import raw_request, request

HOOK = "/internal-egress-services-preshutdown"


def test_routes_methods_and_both_families(lab):
    pod = lab.sidecar()
    container = pod.start()
    for address in (pod.ipv4, pod.ipv6):
        assert request(lab.world, address, 9002, "/healthz?x=1").text == "ok"
    assert [container.get(path).status for path in ("/metrics", "/debug/", HOOK, "/")] == [404] * 4
    assert request(pod, "127.0.0.1", 9002, "/healthz", "POST").status == 405
    head = raw_request(pod, b"HEAD /healthz HTTP/1.0\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200 OK")
    assert head.endswith(b"\r\n\r\n")


@pytest.mark.parametrize(("value", "from_outside"), [(":9100", True), ("localhost:9100", False)])
def test_it_listens_where_people_say(lab, value, from_outside):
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
