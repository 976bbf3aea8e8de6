"""What earlier releases stored still opens. `samples/` has each version of each format."""

import json
from pathlib import Path

import msgspec
import pytest

from containerboot.features.failover.plan import Message
from containerboot.kube.summary import parse_summary
from tests.lab import parts
from tests.lab.cluster import Secret
from tests.lab.tailnet import DOMAIN
from tests.support.fleet import add_proxy, fleet
from tests.support.waiting import eventually

SAMPLES = Path(__file__).with_name("samples")
RECORDS = {"containerboot_flags": "containerboot-flags.json", "containerboot_serve": "containerboot-serve.json"}
# The serve config that the sample tells of, and port 2222, which a person added.
SERVED = {
    "TCP": {"443": {"TCPForward": "127.0.0.1:8080"}, "2222": {"TCPForward": "127.0.0.1:22"}},
    "AllowFunnel": {f"sidecar.{DOMAIN}:443": True},
    "Services": {
        "svc:wiki": {
            "TCP": {"80": {"HTTP": True}},
            "Web": {f"wiki.{DOMAIN}:80": {"Handlers": {"/": {"Proxy": "http://127.0.0.1:8080"}}}},
        }
    },
}


@pytest.mark.parametrize("store", ["a directory", "a file that a flag names", "a Secret"])
def test_version_1_of_both_records_is_undone_with_no_new_login(lab, store):
    pod = lab.sidecar(version=parts.NEW, CONTAINERBOOT_DRAIN="0")
    if store == "a Secret":
        pod.join_cluster().env["TS_STATE_DIR"] = None
    elif store == "a file that a flag names":
        pod.env |= {"TS_STATE_DIR": None, "TS_TAILSCALED_EXTRA_ARGS": "--state=/var/lib/tailscale/node.json"}
    first = pod.start(pod.upstream)
    first.tailscale("set", "--accept-routes", "--advertise-routes=10.8.0.0/24", "--report-posture")
    first.localapi("serve-config", "POST", SERVED)
    first.kill()
    for key, name in RECORDS.items():
        if store == "a Secret":
            pod.secret.patch({key: (SAMPLES / name).read_text()})
        else:
            (pod.state / name).write_bytes((SAMPLES / name).read_bytes())

    second = pod.start().await_ready()
    eventually(lambda: second.serve_config == {"TCP": {"2222": SERVED["TCP"]["2222"]}})
    prefs = second.prefs
    assert (prefs["RouteAll"], prefs["AdvertiseRoutes"] or None, prefs["PostureChecking"]) == (False, None, True)
    assert "Logging in" not in "".join(second.own_lines)
    assert [each.id for each in lab.control.devices()] == [second.status()["node"]["id"]]


def test_version_2_of_the_summary_is_read_whole_and_keeps_every_field_of_version_1():
    first, second = ((SAMPLES / f"containerboot_status{each}.json").read_bytes() for each in ("", "-2"))
    assert msgspec.json.encode(parse_summary(second)) == second.strip()
    assert json.loads(first).keys() <= json.loads(second).keys()
    assert (parse_summary(first).version, parse_summary(first).findings) == ("0.1.0", None)


@pytest.mark.parametrize("ending", ["", "-2"])
def test_each_version_of_the_print_of_fleet_is_read(lab, ending):
    summary = json.loads((SAMPLES / "containerboot_status.json").read_text())
    before = json.loads((SAMPLES / f"fleet{ending}.json").read_text())
    summary["version"] = before["proxies"][0]["version"]
    (row,) = before["proxies"]
    summary["pod_uid"], row["namespace"] = add_proxy(lab.namespace, "ingress"), lab.namespace.name
    (path := lab.directory / "before.json").write_text(json.dumps(before))
    secret = Secret(lab.namespace, "ingress-0")
    device = {"device_id": row["device_id"], "device_fqdn": f"{row['device_name']}."}
    secret.patch({"containerboot_status": json.dumps(summary), **device})

    same = fleet(lab.namespace, "--json", "--since", path)
    assert same.returncode == 0, same.stdout + same.stderr
    assert (row | {"pod_uid": summary["pod_uid"]}).items() <= json.loads(same.stdout)["proxies"][0].items()
    secret.patch({"device_id": "another"})
    assert fleet(lab.namespace, "--since", path).returncode == 1


def test_a_secret_with_version_1_of_a_replicas_records_opens_as_the_same_node(lab):
    """Both tell of a run that has ended, so a start removes them."""
    pod = lab.ingress_replica(CONTAINERBOOT_FAILOVER="true", POD_UID="ce08852d-5af9-4a8c-b383-c1b1f58e46ff")
    assert pod.start().stop() == 0
    before = pod.secret.read()
    records = {key: (SAMPLES / f"{key}.json").read_text() for key in ("containerboot_watch", "containerboot_failover")}
    pod.secret.patch(records)
    pod.start().await_ready()
    assert pod.secret.read().keys().isdisjoint(records)
    assert [pod.secret[key] for key in ("device_id", "_machinekey")] == [before["device_id"], before["_machinekey"]]


def test_each_version_of_failovers_message_is_empty_to_the_other():
    first, second = ((SAMPLES / f"containerboot_failover{each}.json").read_bytes() for each in ("", "-2"))
    assert msgspec.json.decode(first, type=Message) == Message()
    assert msgspec.json.encode(msgspec.json.decode(second, type=Message)) == second.strip()
    assert json.loads(second).keys().isdisjoint(json.loads(first))  # Version 1 skips the fields that it does not know.
