"""Hosts as they are: we ask no more of the kernel, the file system or our libraries than we must."""

import json
import os
import re
import sys
import sysconfig
import uuid

import pytest

from tests.lab import parts
from tests.lab.container import AS_USER_1000, CONTROL
from tests.lab.internet import exit_node
from tests.lab.traffic import assert_reaches
from tests.support.configs import ingress_entry, site
from tests.support.fleet import add_proxy, fleet
from tests.support.flows import SERVICE, assert_moves_a_flow
from tests.support.hurry import hurried
from tests.support.old_kernel import without_calls
from tests.support.waiting import eventually

OLDEST_LIBRARIES = [re.sub(r">=([^,]+).*", r"==\1", each) for each in parts.PROJECT["dependencies"]]


def test_a_sidecar_logs_in_on_a_kernel_with_no_memfd_and_its_key_stays_out_of_argv(lab, version):
    key = f"tskey-auth-{uuid.uuid4().hex}"  # It is in no file of the checkout, which may itself be under /tmp.
    lab.control.policy(AuthKey=key)
    pod = lab.sidecar(version=version, TS_AUTHKEY=key)
    real = parts.tailscale(version) / "tailscale"
    pod.shim("tailscale", f'echo "$@" >>/tmp/argv; exec {real} "$@"')
    container = pod.start(wrap=without_calls("after-3.10")).await_ready()
    argv = container.path("/tmp/argv").read_text()
    assert "--auth-key=file:/proc/self/fd/" in argv and key not in argv
    assert container.exec("grep", "-rls", key, "/tmp", "/dev/shm", "/var/lib/tailscale").stdout == ""


def test_a_proxy_pod_works_with_only_the_system_calls_of_linux_3_10(lab):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(TS_DEST_IP=backend.ipv4)
    pod.config.put("cap-106.hujson", json.dumps(pod.config_fields).encode("utf-8-sig"))  # tailscaled needs a copy.
    container = pod.start(wrap=without_calls("after-3.10")).await_ready()
    assert_reaches(client, pod.device.ipv4, backend)
    assert container.exec(CONTROL, "doctor").returncode == 0
    assert container.stop() == 0


def test_a_seccomp_profile_that_denies_threads_is_named(lab):
    container = lab.sidecar().run(wrap=without_calls("clone3", "EPERM"))
    assert container.wait() == 1
    assert "denies clone3" in container.last_line and "Traceback" not in container.log


@pytest.mark.parametrize("requirements", [OLDEST_LIBRARIES, ["kubernetes==36.*"]], ids=["oldest", "kubernetes-36"])
def test_other_releases_of_our_libraries_work(lab, requirements):
    libraries = str(parts.libraries(*requirements))
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod = lab.ingress_replica(cluster={"verbs": ("get", "update", "patch", "create"), "secret": None})
    pod.env |= {"PYTHONPATH": libraries, "TS_ENABLE_METRICS": "true"}
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, first.ipv4))})
    container = pod.start().await_ready()
    assert container.exec("python", "-c", "import kubernetes as k; print(k.__file__)").stdout.startswith(libraries)
    assert pod.secret["device_fqdn"] == pod.device.fqdn
    assert_moves_a_flow(lab, pod, client, first, second)
    assert container.await_ready().metrics()["ready"] == 1
    for command in ("check", "doctor", "status", "health"):
        done = container.exec(CONTROL, command)
        assert done.returncode == 0, done.stdout + done.stderr

    add_proxy(lab.namespace, "wiki")
    assert "1 of 1 well" in fleet(lab.namespace, env={"PYTHONPATH": libraries}).stdout
    refused = fleet(lab.namespace, token="expired", env={"PYTHONPATH": libraries})
    assert "does not accept your credentials" in refused.stderr


def test_a_proxy_loads_only_the_parts_of_its_libraries_that_it_uses_and_has_no_other_process(lab):
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod = lab.ingress_replica(PYTHONPROFILEIMPORTTIME="1")
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, first.ipv4))})
    container = pod.start()
    assert_moves_a_flow(lab, pod, client, first, second)
    imported = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", container.log))
    assert {"kubernetes.client.rest", "pyroute2.conntrack"} <= imported
    assert not imported & {"yaml", "pydantic", "kubernetes.client.api_client", "pyroute2.ndb", "pyroute2.iproute"}
    eventually(lambda: set(container.processes()) == {container.init, container.supervisor, container.daemon})
    doctor = container.exec(CONTROL, "doctor")
    assert "can be read, updated and patched" in doctor.stdout and " urllib3" not in doctor.stderr


def test_it_works_under_a_launcher_that_adds_its_paths_from_inside_as_nixs_does(lab):
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod, python = lab.ingress_replica(), os.path.realpath(sys.executable)
    for name, function in (("start", "main"), ("control", "control")):
        lines = [f"#!{python}", f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"]
        (pod.programs / name).write_text(
            "\n".join([*lines, f"from containerboot.__main__ import {function} as f; f()"])
        )
        (pod.programs / name).chmod(0o755)
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, first.ipv4))})
    container = pod.start("start")
    assert "ModuleNotFoundError" in container.exec(python, "-c", "import containerboot").stderr
    assert_moves_a_flow(lab, pod, client, first, second)
    assert container.await_ready().exec("control", "doctor").returncode == 0
    assert json.loads(container.exec("control", "status", "--json").stdout)["forwards"][0]["packets"] >= 1

    exit_node(lab)
    sidecar = lab.sidecar(extra_args="--exit-node=gate", TS_USERSPACE="false", CONTAINERBOOT_KILL_SWITCH="true")
    sidecar.start(pod.programs / "start").await_ready()
    assert "5151:" in sidecar.sh("ip rule")


def test_a_state_directory_named_tailscale_that_is_not_ours_gets_advice_that_works(lab, version):
    pod = lab.sidecar(version=version)
    pod.state.chmod(0o777)
    container = pod.run(wrap=AS_USER_1000)
    assert container.wait() == 1
    assert "use a subdirectory such as /var/lib/tailscale/state" in container.last_line
    assert "memory limit" not in container.log and list(pod.state.iterdir()) == []
    for _ in range(2):
        assert pod.start(env={"TS_STATE_DIR": "/var/lib/tailscale/state"}, wrap=AS_USER_1000).stop() == 0
    assert len(lab.control.devices()) == 1


@pytest.mark.parametrize("flag", ["--state=mem:", "--state=/tmp/elsewhere.state", "--statedir=/tmp/elsewhere"])
def test_a_read_only_state_directory_does_not_matter_if_the_state_is_elsewhere(lab, flag):
    pod = lab.sidecar(TS_TAILSCALED_EXTRA_ARGS=flag)
    container = pod.start(prepare="mount -o remount,bind,ro /var/lib/tailscale").await_ready()
    assert "cannot hold state" not in container.log


@pytest.mark.parametrize("limit", ["max_inotify_watches", "max_inotify_instances"])
def test_a_change_is_seen_when_inotify_cannot_be_had(lab, limit):
    """The limit is set in a user namespace of the container's own. The usual poll is put out of reach."""
    pod = lab.sidecar(TS_SERVE_CONFIG="/config/serve.json")
    volume = pod.volume("/config")
    volume.put("serve.json", site("10.0.0.1", port=80))
    no_inotify = ["unshare", "--map-root-user", "sh", "-ec", f'echo 0 >/proc/sys/user/{limit}; exec "$@"', "sh"]
    container = pod.start(*no_inotify, *hurried("no poll beside inotify")).await_ready()
    volume.put("serve.json", site("10.0.0.2", port=80))
    eventually(lambda: "10.0.0.2" in json.dumps(container.serve_config))


@pytest.mark.parametrize("kind", ["sidecar", "proxy"])
def test_the_password_in_a_login_servers_url_is_in_no_log_and_no_print(lab, version, kind):
    url = lab.control.url.replace("://", "://ann:hunter2@")
    if kind == "sidecar":
        pod = lab.sidecar(version=version, TS_EXTRA_ARGS=f"--login-server={url}", CONTAINERBOOT_LOG_LEVEL="debug")
        pod.env["TS_SERVE_CONFIG"] = json.dumps(site("ann:hunter2@10.0.0.1", port=80))
    else:
        pod = lab.proxy(version=version)
        pod.configure(ServerURL=url)
    container = pod.start()
    prints = [container.exec(CONTROL, *argv.split()) for argv in ("check", "check --json", "status --json", "doctor")]
    assert container.stop() == 0
    assert "control server key from http://ann:<hidden>@" in container.log
    assert "hunter2" not in container.log + "".join(done.stdout + done.stderr for done in prints)
