"""Shared certificates, from a real ACME server."""

import re
import subprocess
from email.utils import parsedate_to_datetime

import pytest

from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Secret
from tests.lab.pod import ALL_VERBS
from tests.lab.tailnet import DOMAIN
from tests.support.certificates import ending_in
from tests.support.configs import site
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

WIKI, SHOP, LATE = (f"{name}.{DOMAIN}" for name in ("wiki", "shop", "late"))


def services(*domains):
    return {"Services": {f"svc:{domain.partition('.')[0]}": site("10.43.0.30", domain, 443) for domain in domains}}


def replica(lab, ca, name, version, *domains):
    pod = lab.ingress_replica(
        name, version, cluster={"verbs": (*ALL_VERBS, "list")}, TS_ENABLE_METRICS="true", **ca.env
    )
    pod.proxies.put("serve-config.json", services(*domains))
    return pod


def test_replica_0_obtains_each_certificate_on_its_own_schedule(lab, version):
    ca = lab.own(CertificateAuthority(lab))
    ca.refused.add(SHOP)
    lab.control.call("dns", {"CertDomains": [WIKI, SHOP]})
    for domain in (WIKI, SHOP, LATE):
        Secret(lab.namespace, domain).create({"tls.crt": "", "tls.key": ""})
    second = replica(lab, ca, "ingress-1", version, WIKI).start().await_ready()
    assert second.daemon.environ()["TS_CERT_SHARE_MODE"] == "ro"
    assert ca.orders == {}

    pod = replica(lab, ca, "ingress-0", version, WIKI, SHOP, LATE)
    container = pod.start().await_log(f"certificate for {WIKI} is current").await_log("the test CA says no")
    assert f"'{LATE}' waits" in container.get("/readyz").text
    lab.control.call("dns", {"CertDomains": [WIKI, SHOP, LATE]})
    container.await_log(f"certificate for {LATE} is current")

    # Neither a change to the config nor a crash asks the CA for the refused domain again.
    pod.proxies.put("serve-config.json", services(WIKI, SHOP))
    container.daemon.kill()
    container.await_log("Startup complete", times=2)
    # v1.102 also orders certificates by itself, so count our own attempts.
    throughout(lambda: container.log.count(f"certificate for {SHOP} cannot be obtained") == 1, 2)
    assert 'apply_failures_total{applier="certificates"} 1.0' in container.get("/metrics").text
    assert SHOP in container.get("/readyz").text

    chain = Secret(lab.namespace, WIKI)["tls.crt"]
    end_date = subprocess.run(
        ["openssl", "x509", "-noout", "-enddate"], input=chain, capture_output=True, text=True
    ).stdout
    shown = re.search(rf'expiry_timestamp_seconds{{domain="{WIKI}"}} (\S+)', container.get("/metrics").text)
    assert float(shown[1]) == parsedate_to_datetime(end_date.strip().removeprefix("notAfter=")).timestamp()
    assert re.search(f"{WIKI}: valid until", container.exec("containerboot", "status").stdout)

    pod.proxies.put("serve-config.json", services(WIKI))
    eventually(lambda: container.get("/readyz").status == 200)


def test_a_thousand_certificates_are_read_without_crowding_the_api_server(lab):
    """On the older daemon, since v1.102 asks for them all at once by itself."""
    ca, domains = lab.own(CertificateAuthority(lab)), [f"site-{number}.{DOMAIN}" for number in range(1000)]
    lab.control.call("dns", {"CertDomains": domains})
    for domain in domains:
        Secret(lab.namespace, domain).create(ending_in(80, domain, ca))
    container = replica(lab, ca, "ingress-0", parts.OLD, *domains).start().await_ready(120)
    assert "cannot be obtained" not in container.log
    assert (container.log.count("is current"), ca.orders) == (len(domains), {})


POLLING_OFTEN = hurried("lab certificates")


def test_an_emptied_secret_gets_a_new_certificate_and_readers_say_when_there_is_none(lab, version):
    ca, stored = lab.own(CertificateAuthority(lab)), Secret(lab.namespace, WIKI)
    lab.control.call("dns", {"CertDomains": [WIKI]})
    stored.create({"tls.crt": "", "tls.key": ""})
    reader = replica(lab, ca, "ingress-1", version, WIKI)
    reader.configure(AdvertiseServices=["svc:wiki"])
    reading = reader.start().await_log("is not in its Secret yet")
    assert reading.get("/readyz?probe").text == f"certs: 1 missing, such as the one for {WIKI}\n"

    container = replica(lab, ca, "ingress-0", version, WIKI).start(*POLLING_OFTEN).await_log("is current")
    assert reading.await_ready().get("/readyz?probe").status == 200
    first = stored["tls.crt"]
    stored.patch({"tls.crt": "", "tls.key": ""})
    eventually(lambda: stored["tls.crt"] not in ("", first))
    container.await_ready()

    ca.refused.add(WIKI)
    stored.patch({"tls.crt": "", "tls.key": ""})
    eventually(lambda: "cannot be obtained" in container.get("/readyz").text)


def test_a_certificate_near_its_end_that_the_ca_will_not_renew_is_a_trouble(lab, version):
    ca = lab.own(CertificateAuthority(lab))
    lab.control.call("dns", {"CertDomains": [WIKI]})
    Secret(lab.namespace, WIKI).create(ending_in(0.5, WIKI, ca))
    ca.refused.add(WIKI)
    pod = replica(lab, ca, "ingress-0", version, WIKI)

    container = pod.start().await_log("cannot be renewed")
    assert re.search("cannot be renewed: .*the test CA says no.*again in 60 s", container.get("/readyz").text)
    assert "is current" not in container.log


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_a_certificate_comes_within_15_minutes_of_the_return_of_a_ca_that_was_away_for_12(lab):
    ca, stored = lab.own(CertificateAuthority(lab)), Secret(lab.namespace, WIKI)
    lab.control.call("dns", {"CertDomains": [WIKI]})
    stored.create({"tls.crt": "", "tls.key": ""})
    with ca.outage():
        container = replica(lab, ca, "ingress-0", parts.NEW, WIKI).start().await_log("cannot be obtained")
        throughout(lambda: WIKI in container.get("/readyz").text, 12 * 60, 10)
    container.await_log("is current", 15 * 60).await_ready()
    assert "BEGIN CERTIFICATE" in stored["tls.crt"]


@pytest.mark.parametrize("verbs", [("watch",), ()], ids=["watched", "polled"])
def test_a_secret_that_is_made_again_gets_its_certificate_at_once_and_the_other_replica_learns_of_it(lab, verbs):
    ca = lab.own(CertificateAuthority(lab))
    lab.control.call("dns", {"CertDomains": [WIKI]})
    labels = {"tailscale.com/secret-type": "certs", "tailscale.com/proxy-group": "ingress"}
    secret, path = Secret(lab.namespace, WIKI), f"{lab.namespace.path}/secrets"

    def make_secret():
        document = {"metadata": {"name": WIKI, "labels": labels}, "data": {"tls.crt": "", "tls.key": ""}}
        lab.namespace.cluster.call("POST", path, document)

    make_secret()
    first, second = (replica(lab, ca, f"ingress-{number}", parts.NEW, WIKI) for number in range(2))
    for pod in (first, second):
        pod.allow(*ALL_VERBS, *verbs)
    second.configure(AdvertiseServices=["svc:wiki"])
    reader = second.start(*hurried("watch", "no certificate check")).await_log("is not in its Secret yet")
    first.start(*hurried("watch")).await_log(f"certificate for {WIKI} is current")
    eventually(lambda: reader.get("/readyz").status == 200)

    lab.namespace.cluster.call("DELETE", f"{path}/{WIKI}")
    make_secret()
    eventually(lambda: "BEGIN CERTIFICATE" in secret["tls.crt"])
    assert ca.orders[WIKI] == 2
