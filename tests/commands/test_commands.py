"""`check`, `status` and `health`."""

import json
import os
import pty
import re
import subprocess

import pytest

from containerboot.commands import NAMES
from containerboot.commands.cli import cli
from tests.lab.container import AS_USER_1000, CONTROL, OURS
from tests.lab.traffic import assert_reaches
from tests.support.configs import egress_entry, ingress_entry, many_ingress, site

IN_KUBERNETES = {"KUBERNETES_SERVICE_HOST": "10.43.0.1", "TS_USERSPACE": "false"}


def check(*argv, **env):
    """With no tailscaled, CLI or firewall tool on PATH."""
    env = {"PATH": "/nonexistent", **{name: str(value) for name, value in env.items()}}
    return subprocess.run([OURS, "check", *argv], env=env, capture_output=True, text=True)


def test_check_prints_the_mode_the_command_lines_and_the_rules():
    done = check(
        TS_USERSPACE="false", TS_DEST_IP="10.0.0.5", TS_AUTHKEY="hush-hush", TS_STATE_DIR="/state", TS_HOSTNAME="edge"
    )
    assert done.returncode == 0
    for expected in (
        "kernel ingress proxy to 10.0.0.5",
        "tailscaled --socket=/tmp/tailscaled.sock --statedir=/state",
        "up --accept-dns=false --hostname=edge '--auth-key=file:<TS_AUTHKEY>'",
        "net.ipv4.ip_forward=1",
        "iptables -t nat -A CB-DNAT -d 192.0.2.1 -j DNAT --to-destination 10.0.0.5",
    ):
        assert expected in done.stdout
    assert "hush" not in done.stdout
    assert "\x1b" not in done.stdout


def test_check_reads_the_files_and_names_each_problem(tmp_path):
    (tmp_path / "serve.json").write_text('{"TCP": ')
    (tmp_path / "egress-services").write_text(
        json.dumps({"good": egress_entry(10001, fqdn="db.example.ts.net"), "bad": egress_entry(10002)})
    )
    done = check(
        "--json", **IN_KUBERNETES, TS_SERVE_CONFIG=tmp_path / "serve.json", TS_EGRESS_PROXIES_CONFIG_PATH=tmp_path
    )
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["ok"]) == (1, False)
    serve, egress = verdict["problems"]
    assert re.match("TS_SERVE_CONFIG.*line 1, column 8", serve)
    assert "'bad' is skipped" in egress
    assert any("--dport 10001" in rule for rule in verdict["rules"])


@pytest.mark.parametrize(
    ("kind", "cause"), [("huge", "larger than the limit of 8,192 KiB"), ("pipe", "not a regular file")]
)
def test_check_refuses_a_file_past_the_limits(tmp_path, kind, cause):
    path = tmp_path / "serve.json"
    os.mkfifo(path) if kind == "pipe" else path.write_bytes(b" " * 9_000_000)
    done = check(TS_SERVE_CONFIG=path)
    assert done.returncode == 1
    assert cause in done.stdout


@pytest.mark.parametrize(
    "name", ["TS_HOSTNAME", "TS_STATE_DIR", "TS_SERVE_CONFIG", "TS_EXTRA_ARGS", "TS_DEST_IP", "TS_AUTHKEY_FILE"]
)
def test_a_value_that_is_not_utf_8_makes_no_traceback(name):
    done = check("--json", **{name: "caf\udce9"})
    assert done.stderr == ""
    assert json.loads(done.stdout)["ok"] == (done.returncode == 0)


def test_check_needs_no_root_and_changes_nothing(lab):
    pod = lab.proxy(sysctler=False, TS_DEST_IP="10.43.0.30")
    container = pod.run(OURS, "check", wrap=AS_USER_1000)
    assert container.wait() == 0
    assert "--config=/etc/tsconfig/proxy/cap-106.hujson" in container.log
    assert (pod.secret.read(), pod.rules(), pod.sh("sysctl -n net.ipv4.ip_forward")) == ({}, [], "0\n")


def test_colour_appears_on_a_terminal():
    terminal, inside = pty.openpty()
    subprocess.run([OURS, "check"], env={}, stdout=inside, check=True)
    assert b"\x1b[" in os.read(terminal, 10_000)
    os.close(terminal)
    os.close(inside)


def test_status_shows_the_node_its_forwards_with_counters_and_what_waits(lab, stack):
    backend, client = lab.backend(), lab.node()
    pod = lab.ingress_replica("ingress-1", stack[0], TS_DEBUG_FIREWALL_MODE=stack[1])
    services = {"svc:db": ingress_entry(("100.100.9.9", backend.ipv4), ("fd7a:115c:a1e0::909", backend.ipv6))}
    pod.proxies.set(
        {"ingress-config.json": services, "serve-config.json": {"Services": {"svc:wiki": site(backend.ipv4, "wiki")}}}
    )
    pod.configure(AdvertiseServices=["svc:db"])
    container = pod.start().await_ready()
    lab.control.approve_routes(pod.device, services={"svc:db": ["100.100.9.9", "fd7a:115c:a1e0::909"]})
    assert_reaches(client, "fd7a:115c:a1e0::909", backend)

    status = container.status()
    assert [(row["backend"], row["packets"] >= 2) for row in status["forwards"]] == [
        (backend.ipv4, False),
        (backend.ipv6, True),
    ]
    assert [row["name"] for row in status["processes"]] == ["containerboot", "tailscaled"]
    screen = container.exec(OURS, "status")
    assert screen.returncode == 0
    for expected in (pod.device.ipv4, "svc:db: advertised", "svc:wiki: served, not advertised", "ingress-1: current"):
        assert expected in screen.stdout

    pod.proxies.put("ingress-config.json", many_ingress(500) | {"svc:bad": {}})
    container.await_log("'svc:bad' is skipped")
    screen = container.exec(OURS, "status")
    assert screen.returncode == 1
    assert re.search(r"Waiting +for \d+ s: ingress service 'svc:bad' is skipped", screen.stdout)
    assert len(screen.stdout.splitlines()) <= 24


def test_health_needs_no_port_and_tells_healthy_from_ready(lab):
    container = lab.sidecar(TS_ENABLE_HEALTH_CHECK=None, TS_SERVE_CONFIG="/etc").start()
    assert container.exec(OURS, "health").stdout == "ok\n"
    ready = container.exec(OURS, "health", "--ready", "--json")
    assert ready.returncode == 1
    assert "it is a directory" in json.loads(ready.stdout)["reasons"][0]
    assert container.path("/tmp/tailscaled.sock.boot").stat().st_mode & 0o777 == 0o600

    container.tailscale("down")
    container.await_log("Node state: Stopped")
    assert container.exec(OURS, "health").returncode == 1
    elsewhere = {"TS_SOCKET": "/tmp/other.sock"}
    assert [container.exec(OURS, command, env=elsewhere).returncode for command in ("health", "status")] == [1, 3]


@pytest.mark.parametrize("argv", [[], ["true"], ["tailscaled"]])
def test_containerbootctl_starts_nothing_but_its_commands(argv):
    done = subprocess.run([CONTROL, *argv], env={"PATH": os.defpath}, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("Usage: containerbootctl")


def test_both_spellings_have_every_command():
    assert sorted(cli.commands) == sorted(NAMES)
    ours, control = (subprocess.run([name, "check", "--json"], env={}, capture_output=True) for name in (OURS, CONTROL))
    assert json.loads(ours.stdout)["ok"]
    assert control.stdout == ours.stdout
