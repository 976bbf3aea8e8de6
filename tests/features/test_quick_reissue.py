"""Asking the operator for a new auth key. It deletes the device when asked, so only a real refusal may ask."""

import pytest

from tests.fakes import wire
from tests.fakes.entrypoint import soon
from tests.lab.tailnet import AUTH_KEY


def test_a_refused_key_is_reported_and_the_next_start_logs_in_with_the_new_one(sandbox):
    sandbox.proxy().configure(AuthKey="tskey-auth-spent")
    sandbox.secret.patch({"device_id": "nOLD"})
    entrypoint = sandbox.run()
    soon(lambda: sandbox.secret["reissue_authkey"] == "tskey-auth-spent")
    assert not sandbox.tailscaled.daemon.is_connected

    sandbox.configure(AuthKey=AUTH_KEY)
    assert entrypoint.wait() == 0
    assert sandbox.secret.read().keys() & {"reissue_authkey", "device_id", "_machinekey"} == set()
    assert "tskey-auth-spent" not in entrypoint.log
    sandbox.start()
    assert sandbox.secret["device_id"] == sandbox.tailnet.device.id


def test_when_no_new_key_comes_the_container_ends(sandbox):
    sandbox.proxy().configure(AuthKey=None)
    entrypoint = sandbox.shorten("reissue").run()
    assert entrypoint.wait() == 1
    assert "no new key came" in entrypoint.last_line


@pytest.mark.parametrize("fault", ["outage", "rate limit"])
def test_a_login_that_is_only_put_off_asks_for_no_key(sandbox, fault):
    tailnet = sandbox.tailnet
    tailnet.is_reachable, tailnet.is_rate_limiting = fault != "outage", fault == "rate limit"
    entrypoint = sandbox.proxy(wire.STRICT).run()
    soon(lambda: sandbox.tailscaled.daemon and sandbox.tailscaled.daemon.failures_seen >= 2)
    tailnet.is_reachable, tailnet.is_rate_limiting = True, False
    entrypoint.await_started()
    assert not any("reissue_authkey" in each for each in sandbox.secret.history if each)
