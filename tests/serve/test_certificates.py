"""Shared certificates, from a real ACME server."""

import re
import subprocess
from email.utils import parsedate_to_datetime

from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Secret
from tests.lab.pod import ALL_VERBS
from tests.lab.tailnet import DOMAIN
from tests.support.configs import site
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
