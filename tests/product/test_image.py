"""The built image (`make image-test`)."""

import json

import pytest

from tests.lab import image, parts
from tests.lab.container import STARTED
from tests.lab.image import ImageContainer
from tests.lab.pod import SYSCTLER
from tests.lab.traffic import assert_reaches
from tests.support.waiting import eventually

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]


def finish(lab, host, *command, options=()):
    container = lab.own(ImageContainer(host, *command, options=options))
    return container.process.wait(60), container.log


def start(lab, pod, *command, options=()):
    env = {name: value for name, value in pod.env.items() if name != "PATH"}
    volumes = [f"--volume={source}:{target}" for target, source in pod.mounts.items()]
    container = lab.own(ImageContainer(pod, *command, env=env, options=[*volumes, *options]))

    def has_started():
        assert STARTED in container.log, container.log[-2000:]
        return True

    eventually(has_started, 60)
    return container


def test_the_image_has_the_layout_that_users_rely_on(lab):
    print(f"\nThe image is {image.size_bytes(image.build()) / 1e6:.0f} MB unpacked")
    script = """
        set -e
        for tool in sh sysctl wget ip nft; do command -v $tool; done
        ls /usr/local/bin/containerboot /usr/local/bin/tailscale /usr/local/bin/tailscaled /tailscale/run.sh
        ls /opt/containerboot/lib/*/site-packages/containerboot/__pycache__/life.*.pyc
        ls /etc/ssl/certs/ca-certificates.crt
        for compiler in cc gcc go; do if command -v $compiler; then exit 1; fi; done
        iptables --version; ip6tables --version; grep SigBlk /proc/self/status
    """
    code, output = finish(lab, lab.host(), "sh", "-c", script)
    assert code == 0, output
    assert output.count("(legacy)") == 2
    assert "SigBlk:\t0000000000000000" in output
    assert finish(lab, lab.host(), "tailscaled", "--version")[1].startswith(f"{parts.NEW}\n")


def test_it_runs_the_operators_sysctler(lab):
    host = lab.host()
    code, output = finish(lab, host, "-c", SYSCTLER, options=["--privileged", "--entrypoint=/bin/sh"])
    assert code == 0, output
    assert host.sh("sysctl -n net.ipv4.ip_forward net.ipv6.conf.all.forwarding") == "1\n1\n"


@pytest.mark.parametrize("options", [[], ["--entrypoint=/tailscale/run.sh"]], ids=["entrypoint", "run.sh"])
def test_it_joins_the_tailnet_and_answers_by_exec(lab, options):
    pod = lab.sidecar(TS_SERVE_CONFIG='{"TCP": {/* a */ "80": {"TCPForward": "127.0.0.1:1",},}} // b')
    container = start(lab, pod, options=options)
    eventually(lambda: "127.0.0.1:1" in container.exec("tailscale", "serve", "status").stdout)
    assert pod.device.ipv4 in container.exec("tailscale", "status").stdout
    assert container.exec("containerboot", "health").returncode == 0
    assert container.exec("wget", "-qO-", "http://127.0.0.1:9002/healthz").stdout == "ok"
    assert container.stop() == 0


def test_the_node_reports_a_container_package_so_that_it_never_updates_itself(lab):
    start(lab, lab.sidecar())
    (node,) = lab.control.call("devices")
    assert node["Hostinfo"]["Package"] == "container"


def test_it_runs_as_user_1000_on_a_read_only_root(lab):
    pod = lab.sidecar()
    pod.state.chmod(0o777)
    pod.sh(f"chown 1000 {pod.state}")
    for _ in range(2):
        assert start(lab, pod, options=["--user=1000:1000", "--read-only", "--cap-drop=all"]).stop() == 0
    assert len(lab.control.devices()) == 1


def test_it_is_an_operator_proxy_and_counts_packets(lab, firewall):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(
        version=parts.NEW, TS_DEST_IP=backend.ipv4, TS_DEBUG_FIREWALL_MODE=firewall, TS_ENABLE_METRICS="true"
    )
    container = start(lab, pod, options=["--privileged"])
    assert_reaches(client, pod.device.ipv4, backend)
    assert pod.secret["device_fqdn"] == pod.device.fqdn
    assert json.loads(container.exec("containerboot", "status", "--json").stdout)["forwards"][0]["packets"] >= 2
    doctor = container.exec("containerboot", "doctor")
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert "containerboot_ready 1" in container.exec("wget", "-qO-", "http://127.0.0.1:9002/metrics").stdout
