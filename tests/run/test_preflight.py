"""What is refused before anything has changed, and how the host is prepared."""

import re
import stat

import pytest

from tests.lab.container import AS_USER_1000

READ_ONLY_SYSCTLS = "mount --bind /proc/sys /proc/sys; mount -o remount,bind,ro /proc/sys"


def assert_refused(container, pattern):
    assert container.wait() == 1
    assert re.search(pattern, container.last_line), container.log
    assert container.log.splitlines() == container.own_lines  # tailscaled never ran.


def test_every_bad_setting_is_reported_in_one_run(lab):
    pod = lab.proxy(sysctler=False, TS_DEST_IP="10.43.0.300", TS_LOCAL_ADDR_PORT="nowhere", TS_TAILNET_TARGET_IP="db")
    container = pod.run()
    assert_refused(container, "")
    named = [re.search(r"error: (\w+)=", line)[1] for line in container.own_lines]
    assert sorted(named) == ["TS_DEST_IP", "TS_LOCAL_ADDR_PORT", "TS_TAILNET_TARGET_IP"]
    assert len(container.termination_log.read_text().splitlines()) == 3
    assert (pod.secret.read(), pod.sh("sysctl -n net.ipv4.ip_forward")) == ({}, "0\n")


def test_a_switch_with_a_separate_value_is_refused_before_the_daemon_starts(lab):
    assert_refused(lab.sidecar(extra_args="--accept-routes true").run(), "Write --accept-routes=true")


def test_a_flag_that_only_a_newer_cli_lists_is_accepted(lab):
    pod = lab.sidecar(extra_args="--brand-new")
    assert_refused(pod.run(), "--brand-new")
    pod.shim("tailscale", r"printf '  --brand-new, --brand-new=false\n    \tdoes more (default false)\n' >&2")
    assert pod.run("containerboot", "check").wait() == 0


def test_the_tun_device_is_made_and_only_needed_sysctls_are_set(lab):
    pod = lab.sidecar(TS_USERSPACE="false", extra_args="--advertise-routes=10.0.0.0/24")
    container = pod.start()
    assert stat.filemode(container.path("/dev/net/tun").stat().st_mode) == "crw-------"
    assert pod.sh("sysctl -n net.ipv4.ip_forward net.ipv6.conf.all.forwarding") == "1\n0\n"
    assert pod.device.ipv4 in container.exec("tailscale", "status").stdout


def test_read_only_sysctls_are_refused_unless_they_are_already_right(lab):
    pod = lab.sidecar(TS_USERSPACE="false", TS_DEST_IP="10.43.0.30")
    assert_refused(pod.run(prepare=READ_ONLY_SYSCTLS), "TS_DEST_IP.*net.ipv4.ip_forward.*privileged init container")
    pod.sh("sysctl -w net.ipv4.ip_forward=1")
    pod.start(prepare=READ_ONLY_SYSCTLS)


def test_a_tun_device_that_cannot_be_opened_is_refused(lab):
    forbid_devices = "mkdir /dev/net; mount -t tmpfs -o nodev none /dev/net; mknod /dev/net/tun c 10 200"
    assert_refused(lab.sidecar(TS_USERSPACE="false").run(prepare=forbid_devices), "cannot be opened.*`devices:`")


def test_a_port_in_use_is_refused(lab):
    pod = lab.sidecar()
    pod.start()
    assert_refused(pod.run(), r"TS_LOCAL_ADDR_PORT=\[::]:9002.*already listens")


def test_a_state_directory_that_cannot_be_written_is_refused(lab):
    assert_refused(lab.sidecar().run(wrap=AS_USER_1000), "TS_STATE_DIR=/var/lib/tailscale.*user 1000 cannot write")


def test_a_state_directory_typed_with_a_stray_space_keeps_its_identity(lab):
    pod = lab.sidecar(TS_STATE_DIR="/var/lib/tailscale/node ")
    pod.start(pod.upstream).stop()
    pod.start()
    assert len(lab.control.devices()) == 1


def test_a_missing_key_file_is_refused_unless_there_is_a_saved_login(lab):
    pod = lab.sidecar()
    env = {"TS_AUTHKEY": None, "TS_AUTHKEY_FILE": "/run/secrets/key"}
    assert_refused(pod.run(env=env), "TS_AUTHKEY_FILE names the file /run/secrets/key")
    pod.start().stop()
    pod.start(env=env)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no cap-N.hujson with N up to 142"),
        ({"cap-999.hujson": "{}"}, "has no cap-N.hujson"),
        ({"cap-95.hujson": '{"Version": "alpha0",\n"Hostname"}'}, "cap-95.hujson.*line 2, column 11"),
    ],
)
def test_an_unusable_config_directory_is_refused(lab, files, cause):
    pod = lab.pod("node").use_config_file()
    pod.config.set(files)
    assert_refused(pod.run(), cause)


def test_a_missing_daemon_is_named(lab):
    assert_refused(lab.sidecar().run(env={"PATH": lab.world.path}), "tailscaled and tailscale cannot be found on PATH")


def test_broken_inline_json_is_refused(lab):
    assert_refused(lab.sidecar(TS_SERVE_CONFIG='{"TCP": x}').run(), "TS_SERVE_CONFIG holds JSON.*column 9")
