"""Each notice, on the real daemon: it is caused, seen everywhere, changes no verdict, and clears."""

import json
from collections import Counter

import pytest

from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Secret
from tests.lab.container import CONTROL
from tests.lab.pod import ALL_VERBS
from tests.lab.tailnet import DOMAIN
from tests.lab.traffic import PORT, Backend
from tests.support.certificates import ending_in
from tests.support.configs import site
from tests.support.hurry import hurried
from tests.support.notices import await_no_notice, await_notice
from tests.support.waiting import eventually

QUICKLY = hurried("lab notices", "lab certificates")
WIKI = f"wiki.{DOMAIN}"


def sidecar(lab, version, **env):
    return lab.sidecar(version=version, TS_ENABLE_METRICS="true", **env)


def test_a_key_near_its_end_and_a_name_that_was_not_asked_for(lab, version):
    pod = sidecar(lab, version)
    container, device = pod.start(*QUICKLY), pod.device
    assert container.status()["notices"] == []
    lab.control.edit(device, KeySecondsLeft=3600, Name="sidecar-1")
    await_notice(container, "key_expiry", "Disable key expiry")
    await_notice(container, "name", "named sidecar-1, and not sidecar")
    assert container.metrics()["key_expiry_timestamp_seconds"] == container.status()["key_expires"]
    shown, doctor = container.exec(CONTROL, "status"), container.exec(CONTROL, "doctor")
    assert (shown.returncode, doctor.returncode) == (0, 0)
    assert shown.stdout.splitlines()[1].startswith("Notices      The node key expires on")
    assert "warn  The node key expires on" in doctor.stdout

    lab.control.edit(device, KeySecondsLeft=15 * 86400, Name="sidecar")
    await_no_notice(container, "key_expiry", "name")


def test_what_is_advertised_or_opened_but_not_allowed(lab, version):
    serve = site("127.0.0.1", port=443) | {"AllowFunnel": {"${TS_CERT_DOMAIN}:443": True}}
    serve["Services"] = {"svc:wiki": site("127.0.0.1", WIKI)}
    arguments = {
        "TS_ROUTES": "10.9.0.0/24",
        "TS_SERVE_CONFIG": json.dumps(serve),
        "extra_args": "--advertise-exit-node",
    }
    pod = sidecar(lab, version, **arguments, **lab.own(CertificateAuthority(lab)).env)
    container = pod.start(*QUICKLY)
    lab.control.edit(pod.device, Funnel=False)
    await_notice(container, "route_approval", "The route 10.9.0.0/24")
    await_notice(container, "exit_node_approval", "as an exit node")
    await_notice(container, "service_approval", "The Service svc:wiki")
    await_notice(container, "funnel", "nodeAttrs")
    shown = " ".join(container.exec(CONTROL, "status").stdout.split())
    assert f"sidecar.{DOMAIN}:443/ -> http://127.0.0.1:8080/, PUBLIC (Funnel)" in shown
    assert "svc:wiki: served, advertised, not approved" in shown

    lab.control.approve_routes(pod.device, ["10.9.0.0/24", "0.0.0.0/0", "::/0"], {"svc:wiki": ["100.100.9.9"]})
    lab.control.edit(pod.device, Funnel=True)
    await_no_notice(container, "route_approval", "exit_node_approval", "service_approval", "funnel")


@pytest.mark.parametrize("daemon_log", ["all", "quiet"])
def test_a_warning_of_the_daemons_that_lasts(lab, version, daemon_log):
    pod = sidecar(lab, version, CONTAINERBOOT_DAEMON_LOG=daemon_log)
    container = pod.start(*QUICKLY)
    with lab.world.outage(f"!= {lab.control.port}", source=pod):  # That leaves the relay.
        container.tailscale("debug", "break-derp-conns")
        await_notice(container, "daemon_health", "relay server")
    assert ("set CONTAINERBOOT_DAEMON_LOG=all" in container.log) == (daemon_log == "quiet")
    await_no_notice(container, "daemon_health")


def test_a_dead_backend_is_found_at_once_when_asked_and_stays_an_event_and_in_the_secret_while_it_lasts(lab):
    host = lab.host()
    pod = lab.ingress_replica(version=parts.NEW, cluster={"events": True}, TS_ENABLE_METRICS="true")
    pod.proxies.put("serve-config.json", {"Services": {"svc:wiki": site(host.ipv4, WIKI)}})
    container = pod.start(*hurried("lab events")).await_ready()
    summary = eventually(lambda: pod.secret.json("containerboot_status"))
    await_notice(container, "backend", f"The backend of svc:wiki, 'http://{host.ipv4}:8080/', takes no connection")
    assert container.metrics()[f'backend_up{{service="svc:wiki",backend="http://{host.ipv4}:8080/"}}'] == 0
    eventually(lambda: "svc:wiki" in pod.secret.json("containerboot_status")["notices"][0])
    eventually(lambda: Counter(event["reason"] for event in lab.namespace.events())["BackendNotice"] >= 2)

    lab.own(Backend(host, "wiki", [host.ipv4]))
    eventually(lambda: pod.secret.json("containerboot_status") == summary)  # With nobody asking.
    assert (summary["pod_uid"], summary["notices"]) == (pod.env["POD_UID"], [])
    await_no_notice(container, "backend")


def test_a_site_that_was_served_by_hand_is_probed_too_unless_that_is_turned_off(lab):
    pod = sidecar(lab, parts.OLD)
    container = pod.start(*QUICKLY)
    container.tailscale("serve", "--bg", "--http=80", str(PORT))
    await_notice(container, "backend", f"The backend of sidecar.{DOMAIN}:80")
    container.stop()
    assert pod.start(env={"CONTAINERBOOT_PROBE_BACKENDS": "false"}).status()["backends"] == []


@pytest.mark.parametrize("place", ["directory", "state Secret", "shared Secret"])
def test_a_certificate_near_its_end_wherever_it_is_kept(lab, place):
    ca = lab.own(CertificateAuthority(lab))
    domain = WIKI if place == "shared Secret" else f"sidecar.{DOMAIN}"
    old, new = (ending_in(days, domain, ca) for days in (3, 80))
    if place == "shared Secret":
        lab.control.call("dns", {"CertDomains": [WIKI]})
        (stored := Secret(lab.namespace, WIKI)).create(old)
        cluster = {"verbs": (*ALL_VERBS, "list")}
        pod = lab.ingress_replica("ingress-1", parts.NEW, cluster=cluster, TS_ENABLE_METRICS="true", **ca.env)
        pod.proxies.put("serve-config.json", {"Services": {"svc:wiki": site("127.0.0.1", WIKI, 443)}})
        pod.configure(AdvertiseServices=["svc:wiki"])
    else:
        pod = sidecar(lab, parts.OLD, TS_SERVE_CONFIG=json.dumps(site("127.0.0.1", port=443)), **ca.env)
        if place == "state Secret":
            pod.join_cluster()
        (pod.state / "certs").mkdir()
    container = pod.start(*QUICKLY)

    def store(pair):
        if place == "directory":
            (pod.state / f"certs/{domain}.crt").write_text(pair["tls.crt"])
        elif place == "state Secret":
            pod.secret.patch({f"{domain}.crt": pair["tls.crt"]})
        elif pair is new:
            stored.patch(pair)
            container.daemon.kill()  # It keeps what it has read for a day.

    store(old)
    await_notice(container, "certificate_expiry", f"The certificate for {domain} expires on")
    assert f'certificate_expiry_timestamp_seconds{{domain="{domain}"}}' in container.metrics()
    store(new)
    await_no_notice(container, "certificate_expiry")
    assert ca.orders == {}
