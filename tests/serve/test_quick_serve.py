"""The serve config, and the Services that are advertised for it."""

import json

import pytest

from tests.fakes import wire
from tests.fakes.entrypoint import soon
from tests.support.configs import site
from tests.support.waiting import throughout

BACKEND = "10.43.0.30"
WIKI = {"Services": {"svc:wiki": site(BACKEND, "wiki.lab.ts.net")}}


@pytest.fixture
def files(sandbox):
    volume = sandbox.volume("serve")
    sandbox.sidecar(TS_SERVE_CONFIG=volume.path / "serve.json")
    return volume


@pytest.mark.parametrize("release", wire.CAPABILITIES)
def test_the_config_follows_the_nodes_name(sandbox, files, release):
    sandbox.tailscaled.version = release
    files.put("serve.json", site(BACKEND, port=443))
    sandbox.start().await_ready()
    assert sandbox.tailscaled.serve_config == site(BACKEND, "sidecar.lab.ts.net", 443)
    with sandbox.tailscaled.daemon.lock:
        sandbox.tailscaled.daemon.edit_prefs({"Hostname": "renamed"})
    soon(lambda: sandbox.tailscaled.serve_config == site(BACKEND, "renamed.lab.ts.net", 443))


def test_a_file_that_comes_late_is_applied_and_a_bad_one_leaves_the_last_good_one(sandbox, files):
    entrypoint = sandbox.start().await_ready()
    files.put("serve.json", WIKI)
    soon(lambda: sandbox.tailscaled.advertised == ["svc:wiki"])
    for bad in ('{"TCP": ', {"TCP": {"80": {"TCPForward": 5}}}):
        files.put("serve.json", bad)
        entrypoint.await_trouble("TS_SERVE_CONFIG")
        assert (sandbox.tailscaled.serve_config, sandbox.tailscaled.advertised) == (WIKI, ["svc:wiki"])
        files.put("serve.json", WIKI)
        entrypoint.await_ready()


def test_a_port_changes_kind_while_the_other_sites_stay_served(sandbox, files):
    files.put("serve.json", WIKI | {"TCP": {"5432": {"HTTP": True}}})
    sandbox.start().await_ready()
    changed = WIKI | {"TCP": {"5432": {"TCPForward": f"{BACKEND}:5432"}}}
    files.put("serve.json", changed)
    soon(lambda: sandbox.tailscaled.serve_config == changed)
    assert [config.get("Services") for config in sandbox.tailscaled.daemon.serve_history] == [WIKI["Services"]] * 3


def test_https_waits_until_the_tailnet_issues_certificates(sandbox):
    sandbox.tailnet.has_https = False
    entrypoint = sandbox.sidecar(TS_SERVE_CONFIG=json.dumps(site(BACKEND, port=443))).start()
    entrypoint.await_trouble("Enable HTTPS")
    assert sandbox.tailscaled.serve_config == {}
    sandbox.tailnet.has_https = True
    soon(lambda: sandbox.tailscaled.serve_config == site(BACKEND, "sidecar.lab.ts.net", 443))
    entrypoint.await_ready()


def test_a_stored_config_is_left_alone_and_its_services_are_advertised_again(sandbox, files):
    files.put("serve.json", WIKI)
    entrypoint = sandbox.start()
    soon(lambda: sandbox.tailscaled.advertised == ["svc:wiki"])
    entrypoint.stop()
    assert sandbox.tailscaled.prefs_at_sigterm["AdvertiseServices"] is None

    (sandbox.state / "containerboot-serve.json").unlink()  # So the config counts as a person's.
    sandbox.start(TS_SERVE_CONFIG=None)
    soon(lambda: sandbox.tailscaled.advertised == ["svc:wiki"])
    assert (sandbox.tailscaled.serve_config, sandbox.tailscaled.daemon.serve_history) == (WIKI, [])


def test_a_locked_config_file_is_named_as_the_cause(sandbox):
    entrypoint = sandbox.use_config_file(Locked=True).start(TS_SERVE_CONFIG=json.dumps(WIKI))
    entrypoint.await_trouble('"Locked": false')
    assert sandbox.tailscaled.serve_config == {}


def drain_right_after(daemon, pref, service):
    """Take a Service out as a person does, at the first moment after that pref is edited."""
    edit_prefs = daemon.edit_prefs

    def edit_and_drain(changes, **options):
        edit_prefs(changes, **options)
        if pref in changes:
            daemon.edit_prefs = edit_prefs
            edit_prefs({"AdvertiseServices": [each for each in daemon.prefs["AdvertiseServices"] if each != service]})

    daemon.edit_prefs = edit_and_drain


def with_services(*names):
    return {"Services": {f"svc:{name}": site(BACKEND, f"{name}.lab.ts.net") for name in names}}


@pytest.mark.parametrize("pref", ["AdvertiseServices", "NotepadURLs"], ids=["written", "checked"])
def test_a_persons_drain_while_the_services_are_being_advertised_stays(sandbox, files, pref):
    files.put("serve.json", with_services("old"))
    entrypoint = sandbox.start().await_log("Now advertising svc:old")
    drain_right_after(sandbox.tailscaled.daemon, pref, "svc:db")
    files.put("serve.json", with_services("db", "wiki"))
    entrypoint.await_log("No longer advertising svc:db")
    throughout(lambda: sandbox.tailscaled.advertised == ["svc:wiki"], 1)
    assert "cannot store" not in entrypoint.await_ready().log


def test_a_persons_drain_stays_while_a_withdrawal_waits_to_be_stored(sandbox, files):
    files.put("serve.json", with_services("old", "db", "wiki"))
    entrypoint = sandbox.start().await_log("Now advertising")
    daemon = sandbox.tailscaled.daemon
    daemon.failing_writes = 1000
    files.put("serve.json", with_services("db", "wiki"))
    entrypoint.await_trouble("cannot store its state")
    with daemon.lock:
        daemon.edit_prefs({"AdvertiseServices": ["svc:wiki"]})
        daemon.failing_writes = 0
    entrypoint.await_ready()
    assert sandbox.tailscaled.advertised == ["svc:wiki"]
