"""A stop signal: withdraw, drain, and stop tailscaled."""

import signal

import pytest

from tests.fakes.entrypoint import soon


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGQUIT], ids=lambda number: number.name)
def test_each_stop_signal_stops_the_daemon_gently(sandbox, number):
    entrypoint = sandbox.sidecar().start()
    entrypoint.signal(number)
    assert entrypoint.wait() == 0
    assert sandbox.tailscaled.prefs_at_sigterm is not None


def test_services_are_withdrawn_and_traffic_goes_on_for_the_drain(sandbox):
    sandbox.use_config_file(AdvertiseServices=["svc:db"])
    entrypoint = sandbox.start(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30", CONTAINERBOOT_DRAIN="10m").await_ready()
    entrypoint.signal()
    entrypoint.await_log("Withdrew svc:db").await_trouble("stopping")
    assert sandbox.tailscaled.advertised == []
    assert entrypoint.get("/healthz").status == 200
    assert sandbox.tailscaled.prefs_at_sigterm is None
    assert sandbox.firewall.backends(sandbox.tailnet.device.ipv4) == ["10.43.0.30"]

    sandbox.tailscaled.exit(0)  # There is nothing left to drain.
    assert entrypoint.wait() == 0
    assert sandbox.firewall.backends(sandbox.tailnet.device.ipv4) == []


def test_a_node_with_no_services_does_not_drain(sandbox):
    assert sandbox.sidecar().start(CONTAINERBOOT_DRAIN="10m").stop() == 0


def test_a_stop_during_the_login_ends_the_command_and_the_daemon(sandbox):
    sandbox.tailnet.is_reachable = False
    entrypoint = sandbox.sidecar().run()
    soon(lambda: "login-state" in (sandbox.tailscaled.daemon.warnings if sandbox.tailscaled.daemon else ()))
    assert entrypoint.stop() == 0
    assert not sandbox.tailscaled.is_running


def test_a_daemon_that_hangs_is_killed_in_the_end(sandbox):
    entrypoint = sandbox.sidecar().shorten("shutdown").start()
    sandbox.tailscaled.freeze()
    assert entrypoint.stop() == 0
    assert "tailscaled did not stop in time" in entrypoint.log
    assert not sandbox.tailscaled.is_running
