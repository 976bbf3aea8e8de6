"""Shared certificates, which replica 0 obtains."""

from tests.fakes.entrypoint import soon
from tests.fakes.serving import Answer
from tests.support.configs import site

WIKI = "wiki.lab.ts.net"
SERVE = {"Services": {"svc:wiki": site("10.43.0.30", WIKI, 443)}}


def test_the_first_replica_orders_a_certificate_once_it_may_and_again_when_the_ca_says(sandbox):
    tailnet = sandbox.tailnet
    sandbox.ingress_replica().proxies.put("serve-config.json", SERVE)
    entrypoint = sandbox.start().await_log("does not list that name")
    assert tailnet.certificate_orders == []

    tailnet.certificate_refusal = Answer(429, "too many new orders\n", {"Retry-After": 1})
    tailnet.service_domains = [WIKI]
    entrypoint.await_log("too many new orders")
    tailnet.certificate_refusal = None
    expiry = f'certificate_expiry_timestamp_seconds{{domain="{WIKI}"}}'
    assert soon(lambda: entrypoint.metric(expiry)) == tailnet.certificates_expire.timestamp()
    assert f"{WIKI}: valid until 2049-01-01" in entrypoint.command("status").stdout
    assert sandbox.tailscaled.call.env["TS_CERT_SHARE_MODE"] == "rw"
    assert sandbox.tailscaled.advertised == []  # That is left to the operator.


def test_another_replica_serves_and_orders_none(sandbox):
    sandbox.tailnet.service_domains = [WIKI]
    sandbox.ingress_replica(name="ingress-1").proxies.put("serve-config.json", SERVE)
    entrypoint = sandbox.start().await_ready()
    assert sandbox.secret["https_endpoint"] == "ingress-1.lab.ts.net"
    assert entrypoint.stop() == 0
    assert (sandbox.tailscaled.serve_config, sandbox.tailnet.certificate_orders) == (SERVE, [])
    assert sandbox.tailscaled.call.env["TS_CERT_SHARE_MODE"] == "ro"


def test_another_replica_is_not_ready_until_an_advertised_services_certificate_is_there(sandbox):
    tailnet = sandbox.tailnet
    tailnet.service_domains = [WIKI]
    tailnet.certificate_refusal = Answer(500, "no state with given ID\n")
    sandbox.ingress_replica(name="ingress-1").configure(AdvertiseServices=["svc:wiki"])
    sandbox.proxies.put("serve-config.json", SERVE)
    entrypoint = sandbox.shorten("certificate check").start()
    entrypoint.await_trouble("is not in its Secret yet")
    tailnet.certificate_refusal = None
    entrypoint.await_ready()
