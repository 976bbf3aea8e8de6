"""CONTAINERBOOT_WATCH among the stand-ins, where no kubelet ever updates the volume."""

import json

from tests.fakes.entrypoint import soon

FILE = "cap-106.hujson"


def watching_replica(sandbox):
    sandbox.shorten("watch").ingress_replica(CONTAINERBOOT_WATCH="true")
    return sandbox.api.add_secret("ingress-0-config", {FILE: json.dumps(sandbox.config_fields)})


def advertise(sandbox, secret, *services):
    secret.patch({FILE: json.dumps(sandbox.config_fields | {"AdvertiseServices": services})})


def test_a_change_comes_by_the_watch_and_an_older_volume_does_not_undo_it_at_a_restart(sandbox):
    secret = watching_replica(sandbox)
    sandbox.api.allowed["secrets"].add("watch")
    entrypoint = sandbox.start().await_ready()
    advertise(sandbox, secret, "svc:db")
    soon(lambda: sandbox.tailscaled.advertised == ["svc:db"])
    soon(lambda: "containerboot_watch" in sandbox.secret.read())
    assert entrypoint.stop() == 0
    sandbox.start().await_ready()
    assert sandbox.tailscaled.advertised == ["svc:db"]


def test_a_role_without_watch_is_a_notice_and_the_volume_still_works(sandbox):
    watching_replica(sandbox)
    entrypoint = sandbox.start().await_ready()
    entrypoint.await_log("Grant it get and watch on Secret ingress-0-config")
    assert [notice["kind"] for notice in entrypoint.status()["notices"]] == ["watch"]
    sandbox.configure(AdvertiseServices=["svc:wiki"])
    soon(lambda: sandbox.tailscaled.advertised == ["svc:wiki"])
