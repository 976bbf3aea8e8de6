"""Files from the API server among the stand-ins, where no kubelet ever updates the volume."""

import json

from tests.fakes.entrypoint import soon
from tests.support.configs import site
from tests.support.waiting import throughout

FILE = "cap-106.hujson"


def replica(sandbox, *timers, **env):
    sandbox.shorten("watch", *timers).ingress_replica(TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT="false", **env)
    serve(sandbox, "svc:db")
    return sandbox.api.add_secret("ingress-0-config", {FILE: json.dumps(sandbox.config_fields)})


def serve(sandbox, *services):
    sandbox.proxies.put("serve-config.json", {"Services": {name: site("127.0.0.1", "db.example") for name in services}})


def advertise(sandbox, secret, *services):
    secret.patch({FILE: json.dumps(sandbox.config_fields | {"AdvertiseServices": services})})


def test_a_change_comes_by_the_watch_and_an_older_volume_does_not_undo_it_at_a_restart(sandbox):
    secret = replica(sandbox)
    sandbox.api.allowed["secrets"].add("watch")
    entrypoint = sandbox.start().await_ready()
    advertise(sandbox, secret, "svc:db")
    soon(lambda: sandbox.tailscaled.advertised == ["svc:db"])
    assert entrypoint.stop() == 0
    sandbox.start().await_ready()
    assert sandbox.tailscaled.advertised == ["svc:db"]


def test_a_role_without_watch_is_polled_and_no_notice_and_a_service_waits_until_it_is_served(sandbox):
    secret = replica(sandbox, "lag")
    entrypoint = sandbox.start().await_ready().await_log("Changes to Secret ingress-0-config are read every")
    assert "watch" not in [notice["kind"] for notice in entrypoint.status()["notices"]]
    advertise(sandbox, secret, "svc:db", "svc:wiki")
    soon(lambda: "svc:wiki is not advertised, since nothing serves it" in entrypoint.get("/readyz").text)
    assert sandbox.tailscaled.advertised == ["svc:db"]
    serve(sandbox, "svc:db", "svc:wiki")
    soon(lambda: sandbox.tailscaled.advertised == ["svc:db", "svc:wiki"])


def test_with_the_variable_a_role_without_watch_is_a_notice(sandbox):
    replica(sandbox, CONTAINERBOOT_WATCH="true")
    entrypoint = sandbox.start().await_ready()
    entrypoint.await_log("Grant it get and watch on Secret ingress-0-config. Until then its changes are read every")
    assert "watch" in [notice["kind"] for notice in entrypoint.status()["notices"]]


def test_turned_off_only_the_volume_counts(sandbox):
    secret = replica(sandbox, CONTAINERBOOT_WATCH="false")
    advertise(sandbox, secret, "svc:db")
    sandbox.start().await_ready()
    throughout(lambda: sandbox.tailscaled.advertised == [], 0.7)
    sandbox.configure(AdvertiseServices=["svc:wiki"])
    soon(lambda: sandbox.tailscaled.advertised == ["svc:wiki"])


def test_a_version_that_the_server_no_longer_vouches_for_gives_way_to_the_volume(sandbox):
    secret = replica(sandbox, "lag")
    sandbox.start().await_ready()
    advertise(sandbox, secret, "svc:db")
    soon(lambda: sandbox.tailscaled.advertised == ["svc:db"])
    secret.delete()
    soon(lambda: sandbox.tailscaled.advertised == [])
