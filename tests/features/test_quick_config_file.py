"""A node that runs from tailscaled's config file."""

import json

from tests.fakes import wire
from tests.fakes.entrypoint import soon


def test_a_changed_file_is_reloaded_and_a_refused_one_leaves_the_last_good_one(sandbox):
    entrypoint = sandbox.use_config_file().start().await_ready()
    assert sandbox.programs.ran("up") == []
    sandbox.configure(AdvertiseServices=["svc:db"])
    soon(lambda: sandbox.tailscaled.advertised == ["svc:db"])

    sandbox.configure(AdvertiseServices=["svc:wiki"], NoSuchField=1)
    entrypoint.await_trouble("cap-106.hujson")
    assert sandbox.tailscaled.advertised == ["svc:db"]

    sandbox.configure(NoSuchField=None)
    soon(lambda: sandbox.tailscaled.advertised == ["svc:wiki"])
    entrypoint.await_ready()


def test_a_crash_while_the_file_is_broken_starts_from_the_last_good_one(sandbox):
    sandbox.env["TS_STATE_DIR"] = sandbox.directory / "state"
    entrypoint = sandbox.use_config_file(AdvertiseServices=["svc:db"]).start()
    sandbox.config.put("cap-106.hujson", '{"Version": ')
    entrypoint.await_trouble("cap-106.hujson cannot be used")
    sandbox.tailscaled.kill()
    soon(lambda: sandbox.tailscaled.starts == 2)
    entrypoint.await_answer("/healthz", 200)
    assert (sandbox.tailscaled.advertised, len(sandbox.tailnet.devices)) == (["svc:db"], 1)

    sandbox.configure(AdvertiseServices=["svc:wiki"])
    soon(lambda: sandbox.tailscaled.advertised == ["svc:wiki"])


def test_the_newest_file_that_the_daemon_understands_is_used_even_with_a_byte_order_mark(sandbox):
    fields = sandbox.use_config_file(wire.OLD).config_fields
    sandbox.config.put("cap-131.hujson", "\ufeff" + json.dumps(fields | {"Hostname": "right"}))
    sandbox.config.put("cap-132.hujson", fields | {"Hostname": "too-new"})
    sandbox.start()
    assert sandbox.tailnet.device.name == "right"


def test_a_refused_key_with_no_secret_to_ask_through_ends_the_container(sandbox):
    entrypoint = sandbox.use_config_file(AuthKey="tskey-auth-wrong").run()
    assert entrypoint.wait() == 1
    assert "invalid authkey" in entrypoint.last_line
    assert "cap-106.hujson" in entrypoint.last_line


def test_a_node_that_is_logged_out_while_it_runs_ends_the_container(sandbox):
    entrypoint = sandbox.use_config_file(wire.STRICT).start()
    sandbox.tailnet.device.deleted = True
    assert entrypoint.wait() == 1
    assert "AuthKey" in entrypoint.last_line
