"""A sidecar's smaller features, on the real daemon."""

import os
import signal
import ssl
import subprocess

import pytest

from tests.lab import parts
from tests.lab.acme import CertificateAuthority
from tests.lab.container import CONTROL, OURS
from tests.lab.tailnet import DOMAIN
from tests.support.hurry import hurried
from tests.support.waiting import eventually, throughout

READ_ONLY_ETC = "mount -o remount,ro,bind /etc"


def test_the_certificate_and_its_key_are_kept_in_a_directory_and_replaced_together(lab, version):
    ca, name = lab.own(CertificateAuthority(lab)), f"sidecar.{DOMAIN}"
    pod = lab.sidecar(version=version, CONTAINERBOOT_CERT_DIR="/mnt", CONTAINERBOOT_CERT_OWNER="999:998", **ca.env)
    directory = pod.plain_volume("/mnt")
    chain, key = directory / "tls.crt", directory / "tls.key"
    with ca.outage():
        container = pod.start(*hurried("lab certificates")).await_log("cannot be obtained")
        assert container.get("/healthz").text == "tls.crt and tls.key are not in /mnt yet\n"
    container.await_ready()
    assert (key.stat().st_uid, key.stat().st_gid, key.stat().st_mode & 0o777) == (999, 998, 0o600)
    first = chain.read_text()
    assert "PRIVATE" not in first + container.log

    (pod.state / f"certs/{name}.crt").unlink()  # So it is ordered again, as at a renewal.
    eventually(lambda: chain.read_text() != first)
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key)  # It raises unless they match.
    assert chain.resolve().parent == key.resolve().parent
    eventually(lambda: len(os.listdir(directory)) == 4)

    key.unlink()
    eventually(lambda: container.get("/readyz") and key.exists())


def test_a_quiet_daemon_shows_its_login_url_and_its_last_lines_when_it_fails(lab, version):
    lab.control.policy(Interactive=True)
    pod = lab.sidecar(version=version, CONTAINERBOOT_DAEMON_LOG="quiet", TS_AUTHKEY=None)
    container = pod.run().await_log("To authenticate").await_log("/auth/")
    url = eventually(lambda: container.status()["login_url"])
    assert url in container.log
    lab.control.call("complete-login", url)
    container.await_started()
    assert container.log.splitlines() == container.own_lines
    assert len(container.own_lines) < 15

    container.daemon.kill()
    before = container.await_log("Starting it again").log.partition("Starting it again")[0]
    assert 30 <= before.count(" tailscaled: ") <= 42
    container.stop()

    container = pod.run(env={"TS_TAILSCALED_EXTRA_ARGS": "--verbos=1"})
    assert container.wait() == 1
    assert "flag provided but not defined: -verbos" in container.log
    assert "before it was ready" in container.last_line


def test_a_quiet_daemon_is_not_held_up_by_a_log_that_nobody_reads(lab):
    pod = lab.sidecar(CONTAINERBOOT_DAEMON_LOG="quiet")
    real = parts.tailscale(pod.version) / "tailscaled"
    pod.shim("tailscaled", f'head -c 5000000 /dev/zero; seq 200000; exec {real} "$@"')
    fill = "mkfifo /tmp/log; exec 3<>/tmp/log; head -c 65536 /dev/zero >&3"
    assert pod.run("sh", "-c", f"{fill}; exec {OURS} >&3 2>&3").await_ready().stop() == 0


@pytest.mark.parametrize("state_dir", [None, "/var/lib/tailscale"], ids=["memory", "directory"])
def test_it_logs_out_at_stop_and_does_not_warn_of_memory(lab, version, state_dir):
    pod = lab.sidecar(version=version, CONTAINERBOOT_LOGOUT="true", TS_STATE_DIR=state_dir)
    container = pod.start()
    assert container.status()["extras"] == {"logout": "at stop"}
    assert container.stop() == 0
    assert any(line.endswith("Logged out") for line in container.own_lines)
    assert not any("warning" in line for line in container.own_lines)
    assert "Logging in with TS_AUTHKEY" in pod.start().log


def test_a_logout_that_cannot_reach_the_control_server_does_not_hold_up_the_stop(lab):
    container = lab.sidecar(CONTAINERBOOT_LOGOUT="true").start()
    with lab.world.outage(lab.control.port, verdict="drop"):
        container.signal()
        assert container.wait(10) == 0
    assert "Could not log out before stopping" in container.log


def test_health_waits_until_healthy_and_fails_at_once_when_the_entrypoint_does(lab):
    pod = lab.sidecar()
    script = f"{OURS} & {CONTROL} health --wait $WAIT"
    with lab.control.outage():
        container = pod.run("sh", "-c", script, env={"WAIT": "2s"})
        assert container.wait() == 1
    assert pod.run("sh", "-c", script, env={"WAIT": "10m"}).wait() == 0
    container = pod.run("sh", "-c", script, env={"WAIT": "10m", "TS_DEST_IP": "nowhere"})
    assert container.wait() == 1
    assert container.last_line.startswith("containerboot has failed: TS_DEST_IP")
    done = subprocess.run([CONTROL, "health", "--wait", "soon"], capture_output=True, text=True)
    assert (done.returncode, "is not a duration" in done.stderr) == (2, True)


@pytest.mark.parametrize(("userspace", "said"), [("true", "in userspace mode"), ("false", "on a read-only root")])
def test_dns_that_cannot_work_is_a_notice(lab, userspace, said):
    pod = lab.sidecar(TS_ACCEPT_DNS="true", TS_USERSPACE=userspace)
    container = pod.start(prepare=READ_ONLY_ETC).await_ready()
    assert [said in each["reason"] for each in container.status()["notices"] if each["kind"] == "dns"] == [True]
    container.stop()
    assert pod.start(prepare=READ_ONLY_ETC, env={"TS_ACCEPT_DNS": None}).status()["notices"] == []


def test_the_resolv_conf_that_a_killed_container_left_is_restored(lab, version):
    lab.control.call("dns", {"Proxied": True})
    pod = lab.sidecar(version=version, TS_ACCEPT_DNS="true", TS_USERSPACE="false")
    pod.plain_volume("/dev/shm")
    resolv_conf = pod.mounts["/etc/resolv.conf"] = pod.directory / "resolv.conf"
    resolv_conf.write_text(original := "nameserver 127.0.0.53\n")
    container = pod.start()
    eventually(lambda: "generated by tailscale" in resolv_conf.read_text())
    container.signal(signal.SIGKILL)
    container.wait()
    eventually(lambda: "tailscale0" not in pod.sh("ip link"))

    with lab.control.outage():
        container = pod.run(*hurried("lab restored notice")).await_log("and is restored")
        throughout(lambda: resolv_conf.read_text() == original, 1)
    container.await_log("No longer a notice: dns").await_ready()
    assert container.stop() == 0
    assert resolv_conf.read_text() == original
