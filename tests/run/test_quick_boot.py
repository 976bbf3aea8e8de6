"""From the environment to a running node, or to a refusal that changes nothing."""

import json
import os
import socket

import pytest

from tests.fakes import wire
from tests.fakes.kernel import FORWARDING, MKNOD
from tests.lab.container import STARTED
from tests.lab.tailnet import AUTH_KEY


@pytest.mark.parametrize("release", wire.CAPABILITIES)
def test_a_sidecar_logs_in_and_becomes_ready_on_each_release(sandbox, release):
    entrypoint = sandbox.sidecar(release).start().await_ready()
    device = sandbox.tailnet.device
    assert f"Running as sidecar.lab.ts.net ({', '.join(device.addresses)})" in entrypoint.log
    assert sandbox.tailscaled.prefs["CorpDNS"] is False
    assert os.readlink(sandbox.kernel.path("/run/tailscale/tailscaled.sock")) == entrypoint.env["TS_SOCKET"]
    assert AUTH_KEY not in entrypoint.log + str(sandbox.programs.calls)
    assert entrypoint.stop() == 0
    assert not sandbox.tailscaled.is_running


def test_kernel_mode_makes_the_tun_device_and_forwards_only_the_family_in_use(sandbox):
    entrypoint = sandbox.sidecar(TS_USERSPACE="false", TS_ROUTES="10.9.0.0/24").start(CONTAINERBOOT_LOG_FORMAT="json")
    assert sandbox.kernel.has_tun
    assert [sandbox.kernel.sysctl(name) for name in FORWARDING.values()] == ["1", "0"]
    assert sandbox.tailscaled.prefs["AdvertiseRoutes"] == ["10.9.0.0/24"]
    assert STARTED in [json.loads(line)["msg"] for line in entrypoint.log.splitlines()]


def test_every_problem_of_the_host_is_named_at_once_and_nothing_is_changed(sandbox):
    sandbox.sidecar(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30")
    sandbox.kernel.grant(MKNOD)
    sandbox.kernel.set_sysctl(FORWARDING[4], 0, read_only=True)
    host, port = sandbox.env["TS_LOCAL_ADDR_PORT"].split(":")
    with socket.create_server((host, int(port))):
        entrypoint = sandbox.run()
        assert entrypoint.wait() == 1
    termination_message = sandbox.kernel.path("/dev/termination-log").read_text()
    for cause in ("NET_ADMIN", "net.ipv4.ip_forward is not 1", "already listens on that port"):
        assert cause in entrypoint.log
        assert cause in termination_message
    assert (sandbox.tailscaled.starts, sandbox.kernel.has_tun, sandbox.firewall.writes) == (0, False, 0)


def test_a_missing_tailscaled_is_named(sandbox):
    sandbox.sidecar().programs.remove("tailscaled")
    entrypoint = sandbox.run()
    assert entrypoint.wait() == 1
    assert "tailscaled cannot be found on PATH" in entrypoint.last_line


def test_a_daemon_that_ends_before_it_answers_is_not_started_again(sandbox):
    entrypoint = sandbox.sidecar(TS_TAILSCALED_EXTRA_ARGS="--no-such-flag").run()
    assert entrypoint.wait() == 1
    assert "exited with status 2 before it was ready" in entrypoint.last_line
    assert len(sandbox.programs.ran("tailscaled")) == 1


def test_a_boot_that_runs_out_of_time_says_what_it_waited_for(sandbox):
    sandbox.tailnet.is_reachable = False
    entrypoint = sandbox.sidecar().run(TS_BOOT_TIMEOUT="2s")
    assert entrypoint.wait() == 1
    assert "did not finish within TS_BOOT_TIMEOUT" in entrypoint.last_line
    assert not sandbox.tailscaled.is_running


def test_a_second_entrypoint_leaves_the_first_alone(sandbox):
    first, second = sandbox.sidecar().start(), sandbox.run()
    assert second.wait() == 1
    assert "already running" in second.last_line
    assert (first.get("/healthz").status, len(sandbox.programs.ran("tailscaled"))) == (200, 1)
