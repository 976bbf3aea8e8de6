"""When tailscaled ends, or its bus does, while the container runs."""

import pytest

from tests.fakes import wire
from tests.fakes.entrypoint import soon
from tests.support.configs import site


def test_a_killed_daemon_is_started_again_as_the_same_device_with_everything_in_force(sandbox):
    files = sandbox.volume("serve")
    files.put("serve.json", {"Services": {"svc:wiki": site("10.43.0.30", "wiki.lab.ts.net")}})
    sandbox.sidecar(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30", TS_SERVE_CONFIG=files.path / "serve.json")
    entrypoint = sandbox.start().await_ready()
    sandbox.firewall.flush()
    sandbox.tailscaled.kill()
    soon(lambda: sandbox.tailscaled.starts == 2)
    entrypoint.await_ready()
    assert "was killed by signal 9" in entrypoint.log
    assert sandbox.firewall.backends(sandbox.tailnet.device.ipv4) == ["10.43.0.30"]
    assert (sandbox.tailscaled.advertised, list(sandbox.tailscaled.serve_config["Services"])) == (["svc:wiki"],) * 2
    assert entrypoint.metric("daemon_restarts_total") == 1


def test_a_daemon_that_keeps_crashing_ends_the_container(sandbox):
    entrypoint = sandbox.sidecar().shorten("crash limit").start()
    for start in (1, 2, 3):
        soon(lambda start=start: sandbox.tailscaled.starts == start)
        entrypoint.await_answer("/healthz", 200)
        sandbox.tailscaled.exit(2)
    assert entrypoint.wait() == 1
    assert "tailscaled exited with status 2" in entrypoint.last_line
    assert sandbox.tailscaled.starts == 3


def test_a_daemon_that_exits_with_zero_takes_the_container_with_it(sandbox):
    entrypoint = sandbox.sidecar().start()
    sandbox.tailscaled.exit(0)
    assert entrypoint.wait() == 0
    assert sandbox.tailscaled.starts == 1


@pytest.mark.parametrize("release", wire.CAPABILITIES)
def test_what_changed_while_the_bus_was_closed_is_not_missed(sandbox, release):
    sandbox.sidecar(release, TS_USERSPACE="false", TS_DEST_IP="10.43.0.30").start()
    daemon = sandbox.tailscaled.daemon
    with daemon.lock:
        daemon.end_watches()
        sandbox.tailnet.device.addresses = ["100.64.9.9"]
        daemon.step()
    soon(lambda: sandbox.firewall.backends("100.64.9.9") == ["10.43.0.30"])
    assert sandbox.firewall.backends("100.64.0.1") == []
    assert sandbox.tailscaled.starts == 1


def test_a_daemon_that_loses_its_tunnel_and_exits_with_zero_is_started_again(sandbox):
    entrypoint = sandbox.sidecar(TS_USERSPACE="false").shorten("repair").start()
    sandbox.tailscaled.exit(0)  # Unlike a stop that was asked for, this leaves its routing rules.
    entrypoint.await_log("exited without being asked to").await_log("Startup complete", times=2)
    assert (sandbox.tailscaled.starts, len(sandbox.tailnet.devices)) == (2, 1)


def test_a_frozen_daemon_is_killed_and_started_again(sandbox):
    entrypoint = sandbox.sidecar().shorten("watchdog", "silence").start()
    entrypoint.await_answer("/livez", 200)
    sandbox.tailscaled.freeze()
    entrypoint.await_log("tailscaled stopped answering").await_log("Startup complete", times=2)
    entrypoint.await_answer("/livez", 200)
    assert len(sandbox.tailnet.devices) == 1
