"""examples/monitoring, under the real promtool and Prometheus."""

import json
import re
import subprocess
from urllib.parse import urlencode

import pytest
import yaml

from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Secret
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import Repeating, assert_reaches, request
from tests.lab.world import end
from tests.support.configs import ingress_entry, site
from tests.support.waiting import eventually

EXAMPLES = parts.CHECKOUT / "examples/monitoring"
RULES = {rule["alert"]: rule for rule in yaml.safe_load((EXAMPLES / "alerts.yaml").read_text())["groups"][0]["rules"]}
DAY = 86400
# For each alert: its series, values that must not fire it, values that must, and the labels that it then has.
CASES = {
    "Unhealthy": ("healthy{}", "0 1x99", "0x99", {}),
    "Unreachable": ("up{}", "1x89 0", "1x80 0x19", {}),
    "DaemonDown": ("daemon_up{}", "0 1x99", "0x99", {}),
    "DaemonRestarting": ("daemon_restarts_total{}", "0x80 1x19", "0+1x99", {}),
    "Unreachable from its start": (
        'up{job="ts",ts_proxy_type="a"}',
        "1x99",
        "0x99",
        {"job": "ts", "ts_proxy_type": "a"},
    ),
    "Trouble": ('troubles{kind="serve",subject="a"}', "_x85 1x14", "1x99", {"kind": "serve"}),
    "ControlDisconnected": ("control_connected{}", "1x85 0x14", "0x99", {}),
    "BackendDown": (
        'backend_up{service="theirs",exported_service="svc:wiki",backend="b"}',
        "1x89 0",
        "0x99",
        {"service": "svc:wiki", "exported_service": "svc:wiki", "backend": "b"},
    ),
    "VisitsFailing": ('notices{kind="visits",subject="a"}', "_x90 1", "1x99", {"kind": "visits", "subject": "a"}),
    "KeyExpiring": ("key_expiry_timestamp_seconds{}", f"{15 * DAY}x99", f"{13 * DAY}x99", {}),
    "CertificateExpiring": (
        'certificate_expiry_timestamp_seconds{domain="d"}',
        f"{15 * DAY}x99",
        f"{13 * DAY}x99",
        {"domain": "d"},
    ),
    "Notice": ('notices{kind="name",subject=""}', "_x85 1x14", "1x99", {"kind": "name"}),
}


def test_every_alert_has_a_case_and_links_to_a_section_of_the_manual():
    headings = re.findall(r"(?m)^## (.*)", (parts.CHECKOUT / "docs/troubleshooting.md").read_text())
    anchors = {re.sub(r"[^a-z -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    assert RULES.keys() == {f"Containerboot{name.split()[0]}" for name in CASES}
    for rule in RULES.values():
        assert rule["annotations"]["runbook_url"].partition("/docs/troubleshooting.md#")[2] in anchors


@pytest.mark.parametrize("name", CASES)
def test_an_alert_fires_for_its_cause_and_not_before(tmp_path, name):
    series, calm, bad, labels = CASES[name]
    rule, labels = RULES[f"Containerboot{name.split()[0]}"], {"instance": "pod", **labels}
    texts = {
        key: re.sub(r"{{ \$labels.(\w+) }}", lambda label: labels[label[1]], text)
        for key, text in rule["annotations"].items()
    }

    def case(values, alerts):
        inputs = {'healthy{instance="pod"}': "1x99", series.replace("{", '{instance="pod",').replace(",}", "}"): values}
        inputs = {key if key.startswith("up{") else f"containerboot_{key}": each for key, each in inputs.items()}
        inputs |= {'up{job="not ours"}': "0x99", 'up{instance="another app of the same job"}': "0x99"}
        return {
            "interval": "1m",
            "input_series": [{"series": key, "values": each} for key, each in inputs.items()],
            "alert_rule_test": [{"eval_time": "90m", "alertname": rule["alert"], "exp_alerts": alerts}],
        }

    tests = [case(calm, []), case(bad, [{"exp_labels": labels | rule["labels"], "exp_annotations": texts}])]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(EXAMPLES / "alerts.yaml")], "tests": tests}))
    done = subprocess.run(
        [parts.prometheus() / "promtool", "test", "rules", tmp_path / "test.yaml"], capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def start_prometheus(lab, target):
    """With the label that a ServiceMonitor adds. Gives the function that asks its API."""
    targets = [{"targets": [target], "labels": {"service": "ingress-metrics"}}]
    config, port = lab.directory / "prometheus.yaml", 30_000 + lab.world.number()
    document = {"global": {"scrape_interval": "4s", "evaluation_interval": "2s"}}
    document["scrape_configs"] = [{"job_name": "proxies", "static_configs": targets}]
    config.write_text(yaml.safe_dump(document | {"rule_files": [str(EXAMPLES / "alerts.yaml")]}))
    argv = [
        f"--config.file={config}",
        f"--storage.tsdb.path={lab.directory}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    lab.cleanup.callback(
        end, lab.world.spawn([parts.prometheus() / "prometheus", *argv], lab.directory / "prometheus.log")
    )

    def ask(path, **query):
        reply = request(lab.world, "127.0.0.1", port, f"/api/v1/{path}?{urlencode(query)}")
        assert reply.status == 200, reply.text
        return json.loads(reply.body)["data"]

    return ask


def test_prometheus_answers_every_query_of_the_dashboard_and_fires_for_a_dead_backend_and_an_expiring_key(lab):
    ca, backend, client, wiki = lab.own(CertificateAuthority(lab)), lab.backend(), lab.node(), f"wiki.{DOMAIN}"
    lab.control.call("dns", {"CertDomains": [wiki]})
    Secret(lab.namespace, wiki).create({"tls.crt": "", "tls.key": ""})
    pod = lab.ingress_replica(version=parts.NEW, TS_ENABLE_METRICS="true", **ca.env)
    services = {"svc:db": ingress_entry(("100.100.9.9", backend.ipv4)), "svc:bad": {}}
    serve = {"Services": {"svc:wiki": site(lab.host().ipv4, wiki, 443)}}
    pod.proxies.set({"ingress-config.json": services, "serve-config.json": serve})
    pod.configure(AdvertiseServices=["svc:wiki"])
    container = pod.start().await_log("is current")
    ask = start_prometheus(lab, f"{pod.ipv4}:9002")
    lab.control.approve_routes(pod.device, services={"svc:db": ["100.100.9.9"], "svc:wiki": ["100.100.9.10"]})
    lab.control.edit(pod.device, KeySecondsLeft=3600)
    assert_reaches(client, "100.100.9.9", backend)

    with Repeating(lambda: ca.fetch(client, "100.100.9.10", wiki), 1) as visits:
        eventually(lambda: visits.results)

    panels = json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        query = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
        eventually(lambda query=query: ask("query", query=query)["result"], 60, 0.5)

    ours = "".join(line for line in container.get("/metrics").text.splitlines(True) if "containerboot_" in line)
    linted = subprocess.run(
        [parts.prometheus() / "promtool", "check", "metrics"], input=ours, capture_output=True, text=True
    )
    assert (linted.returncode, linted.stderr) == (0, "")

    def firing():
        alerts = ask("alerts")["alerts"]
        return {
            each["labels"]["alertname"]: each["annotations"]["summary"] for each in alerts if each["state"] == "firing"
        }

    eventually(lambda: firing().keys() == {"ContainerbootBackendDown", "ContainerbootKeyExpiring"}, 120, 1)
    assert "The backend of svc:wiki, http://10.42." in firing()["ContainerbootBackendDown"]
