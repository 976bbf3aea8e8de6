"""What docs/versions.md promises to people who build their own image: these programs are enough."""

import json
import shutil
from pathlib import Path

import pytest

from tests.lab import parts
from tests.lab.container import CONTROL, OURS
from tests.lab.pod import SYSCTLER
from tests.lab.traffic import assert_reaches
from tests.support.configs import ingress_entry
from tests.support.flows import SERVICE, assert_moves_a_flow


@pytest.fixture
def minimal_path(lab):
    """One directory with busybox, legacy iptables, Tailscale and our two commands."""
    directory, busybox = lab.directory / "minimal", shutil.which("busybox", path=parts.SYSTEM_PATH)
    directory.mkdir()
    programs = dict.fromkeys(lab.world.sh("busybox --list").split(), busybox)
    for tool in ("iptables", "ip6tables"):
        for form in ("", "-save", "-restore"):
            legacy = shutil.which(f"{tool}-legacy{form}", path=parts.SYSTEM_PATH)
            programs |= dict.fromkeys((f"{tool}{form}", f"{tool}-legacy{form}"), legacy)
    programs |= {name: parts.tailscale(parts.NEW) / name for name in ("tailscale", "tailscaled")}
    programs |= {Path(command).name: command for command in (OURS, CONTROL)}
    for name, target in programs.items():
        (directory / name).symlink_to(target)
    assert "nft" not in programs
    return ["env", f"PATH={directory}"]


def test_a_proxy_pod_needs_only_busybox_legacy_iptables_tailscale_and_the_package(lab, minimal_path):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(version=parts.NEW, sysctler=False, TS_DEST_IP=backend.ipv4)
    assert pod.run("sh", "-c", SYSCTLER, wrap=minimal_path).wait() == 0
    container = pod.start("containerboot", wrap=minimal_path).await_ready()

    assert_reaches(client, pod.device.ipv4, backend)
    assert pod.secret["device_fqdn"] == pod.device.fqdn
    assert container.daemon.environ()["PATH"] == str(lab.directory / "minimal")
    assert json.loads(container.exec("containerbootctl", "status", "--json").stdout)["forwards"][0]["packets"] >= 2
    doctor = container.exec("containerbootctl", "doctor")
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert not [line for line in container.own_lines if "warning" in line]
    assert container.stop() == 0


def test_a_udp_flow_follows_its_backend_with_no_conntrack_program(lab, minimal_path):
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod = lab.ingress_replica(version=parts.NEW)
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, first.ipv4))})
    pod.start("containerboot", wrap=minimal_path)
    assert_moves_a_flow(lab, pod, client, first, second)
