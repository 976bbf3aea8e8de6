"""Our series, as Prometheus's own parser reads them."""

import time

import psutil
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from containerboot.base.converge import Tally
from containerboot.base.troubles import Kind
from containerboot.features.certificates.schedule import Certificate
from containerboot.forward.connections import Connections
from containerboot.forward.ruleset import Forward, Ruleset
from containerboot.run.metrics import MOST_SUBJECTS, own_metrics
from containerboot.run.report import Backend, Figures, Notice, Report
from tests.lab.traffic import assert_reaches, tcp_name
from tests.support.configs import ingress_entry
from tests.support.waiting import eventually


def families(connections=None, **fields):
    report = Report(
        "1",
        "",
        0,
        1,
        None,
        2,
        "",
        None,
        "",
        (),
        "",
        None,
        0,
        (),
        (),
        (),
        fields.pop("certificates", ()),
        "",
        "",
        **fields,
    )
    text = own_metrics(report, Figures({"a": Tally(3)}, connections or {}, {}, {}, True, True)).decode()
    return {each.name.removeprefix("containerboot_"): each for each in text_string_to_metric_families(text)}


@given(st.text(st.sampled_from('an."\\\n{}=, #é'), min_size=1, max_size=8))
def test_a_name_stays_text(name):
    found = families({name: 4}, certificates=[Certificate(name, expires=9)], backends=[Backend(name, name, True)])
    assert found["certificate_expiry_timestamp_seconds"].samples[0][1:3] == ({"domain": name}, 9)
    assert found["backend_up"].samples[0][1:3] == ({"service": name, "backend": name}, 1)
    assert (found["connections"].type, found["connections"].samples[0][1:3]) == ("counter", ({"service": name}, 4))
    assert found["apply"].samples[0][:3] == ("containerboot_apply_total", {"applier": "a"}, 3)


def test_subjects_are_bounded_and_still_add_up():
    samples = families(notices=[Notice(Kind.BACKEND, f"svc:{n}", "", time.time()) for n in range(300)])[
        "notices"
    ].samples
    assert (len(samples), sum(each.value for each in samples)) == (MOST_SUBJECTS + 1, 300)


@given(st.lists(st.one_of(st.sampled_from(["read", "open"]), st.permutations(["a", "b", "c"]))))
def test_every_connection_is_counted_once_whatever_is_rewritten(steps):
    connections, kernel, opened = Connections(), {}, 0
    for step in (["a", "b", "c"], *steps, "read"):
        if step == "open":
            kernel["a"], opened = kernel["a"] + 1, opened + 1
            continue
        connections.add({4: list(kernel.values())})
        if step != "read":
            connections.follow(Ruleset("t", tuple(Forward(name, "10.0.0.1") for name in step)), {4, 6})
            kernel = dict.fromkeys(step, 0)
    assert connections.totals == {"a": opened, "b": 0, "c": 0}


def test_connections_survive_a_rewrite_and_our_series_a_frozen_or_absent_daemon(lab, stack):
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod = lab.ingress_replica(version=stack[0], TS_DEBUG_FIREWALL_MODE=stack[1], TS_ENABLE_METRICS="true")
    four, six, name = "100.100.9.9", "fd7a:115c:a1e0::909", 'connections_total{service="svc:db"}'
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((four, first.ipv4), (six, first.ipv6))})
    container = pod.start()
    lab.control.approve_routes(pod.device, services={"svc:db": [four, six]})
    assert_reaches(client, six, first)
    before = container.metrics()
    assert (before["daemon_up"], before["control_connected"]) == (1, 1)
    assert any(key.startswith("build_info{") and f'tailscale_version="{stack[0]}' in key for key in before)

    assert [tcp_name(client, address) for address in (four, six)] == ["first"] * 2
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((four, second.ipv4), (six, first.ipv6))})
    container.await_log(f"No longer forwarding {four} to {first.ipv4}")
    assert container.log.count(f"{six} to") == 1  # The log has the change, and not the whole again.
    assert [tcp_name(client, address) for address in (four, six)] == ["second", "first"]
    assert container.metrics()[name] == before[name] + 4

    container.daemon.suspend()
    eventually(lambda: container.daemon.status() == psutil.STATUS_STOPPED)  # Its threads run on until then.
    frozen = container.metrics()
    assert (frozen["daemon_up"], frozen["control_connected"], frozen[name]) == (0, 0, before[name] + 4)
    with pod.api_outage():  # So that the next one cannot start.
        container.daemon.kill()
        eventually(lambda: container.metrics()["healthy"] == 0)
        assert container.metrics()['troubles{kind="node",subject=""}'] == 1
