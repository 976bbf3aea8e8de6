"""CONTAINERBOOT_FAILOVER among the stand-ins. The test plays the other replica, through that one's state Secret."""

import json
import socket

import pytest

from tests.fakes.entrypoint import soon
from tests.support.waiting import throughout

RECORD = "containerboot_failover"
SERVICE = "svc:db"


@pytest.fixture
def backend():
    """A bound socket, which refuses connections until it listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def url_of(backend):
    return "http://{}:{}".format(*backend.getsockname())


def start_beside_a_sibling(sandbox, backend):
    sandbox.shorten("quick failover").ingress_replica(
        CONTAINERBOOT_FAILOVER="true", TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT="false"
    )
    sandbox.api.allowed["secrets"].add("watch")
    site = {"TCP": {"80": {"HTTP": True}}, "Web": {"db.lab.ts.net:80": {"Handlers": {"/": {"Proxy": url_of(backend)}}}}}
    sandbox.proxies.put("serve-config.json", {"Services": {SERVICE: site}})
    sandbox.configure(AdvertiseServices=[SERVICE])
    sibling = sandbox.api.add_secret("ingress-1", {})
    entrypoint = sandbox.start().await_ready()
    sibling.patch(sandbox.secret.read() | {"pod_uid": "sibling"})
    return entrypoint, sibling


def test_a_service_is_withdrawn_only_once_a_sibling_vouches_and_returns_with_its_backend(sandbox, backend):
    entrypoint, sibling = start_beside_a_sibling(sandbox, backend)
    ask = soon(lambda: sandbox.secret.json(RECORD)["asks"][SERVICE])
    assert ask["backends"] == [url_of(backend)]
    throughout(lambda: sandbox.tailscaled.advertised == [SERVICE], 0.3)

    sibling.patch({RECORD: json.dumps({"pod_uid": "sibling", "vouches": [ask["nonce"]]})})
    soon(lambda: sandbox.tailscaled.advertised == [])
    entrypoint.await_log(f"{SERVICE} is left to another replica")

    backend.listen(128)
    soon(lambda: sandbox.tailscaled.advertised == [SERVICE])


def test_a_replica_that_reaches_the_backend_vouches_for_it(sandbox, backend):
    backend.listen(128)
    _, sibling = start_beside_a_sibling(sandbox, backend)
    asks = {SERVICE: {"nonce": "0123", "backends": [url_of(backend)]}}
    sibling.patch({RECORD: json.dumps({"pod_uid": "sibling", "asks": asks})})
    soon(lambda: sandbox.secret.json(RECORD)["vouches"] == ["0123"])
