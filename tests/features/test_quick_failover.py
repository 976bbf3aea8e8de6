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
    sibling.patch({key: value for key, value in sandbox.secret.read().items() if key != RECORD})
    return entrypoint, sibling


def test_a_service_is_withdrawn_only_once_a_sibling_vouches_and_returns_with_its_backend(sandbox, backend):
    entrypoint, sibling = start_beside_a_sibling(sandbox, backend)
    ask = soon(lambda: sandbox.secret.json(RECORD))
    assert ask["wanted"] == {SERVICE: []}
    of_version_1 = {"pod_uid": sibling["pod_uid"], "vouches": [ask["nonce"]]}
    for vouches_for_nothing in (of_version_1, {"leases": {ask["nonce"]: "none"}}, {"leases": {"another": "1"}}):
        sibling.patch({RECORD: json.dumps(vouches_for_nothing)})
        throughout(lambda: sandbox.tailscaled.advertised == [SERVICE], 0.3)

    sibling.patch({RECORD: json.dumps({"leases": {ask["nonce"]: "1"}})})
    soon(lambda: sandbox.tailscaled.advertised == [])
    entrypoint.await_log(f"{SERVICE} is left to another replica")

    backend.listen(128)
    soon(lambda: sandbox.tailscaled.advertised == [SERVICE])


def test_a_replica_that_reaches_the_backend_vouches_once_it_is_approved(sandbox, backend):
    backend.listen(128)
    _, sibling = start_beside_a_sibling(sandbox, backend)
    sibling.patch({RECORD: json.dumps({"nonce": "0123", "wanted": {"svc:another": [], SERVICE: []}})})
    throughout(lambda: RECORD not in sandbox.secret.read(), 0.6)
    sandbox.tailnet.device.services = {SERVICE: ["100.100.9.9"]}
    soon(lambda: sandbox.secret.json(RECORD) == {"leases": {"0123": "2"}})
