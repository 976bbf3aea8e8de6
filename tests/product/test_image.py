"""The built image (`make image-test`)."""

import json
import re

import pytest

from containerboot import __version__
from containerboot.commands import NAMES
from tests.lab import image, parts
from tests.lab.container import STARTED
from tests.lab.image import ImageContainer
from tests.lab.internet import Internet, exit_node
from tests.lab.pod import SYSCTLER
from tests.lab.traffic import PORT, assert_reaches, request
from tests.support.configs import ingress_entry
from tests.support.fleet import add_proxy
from tests.support.flows import SERVICE, assert_moves_a_flow
from tests.support.waiting import eventually

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]


def finish(lab, host, *command, options=()):
    container = lab.own(ImageContainer(host, *command, options=options))
    return container.process.wait(60), container.log


def run(lab, pod, options=()):
    env = {name: value for name, value in pod.env.items() if name != "PATH"}
    volumes = [f"--volume={source}:{target}" for target, source in pod.mounts.items()]
    return lab.own(ImageContainer(pod, env=env, options=[*volumes, *options]))


def start(lab, pod, options=()):
    container = run(lab, pod, options)

    def has_started():
        assert STARTED in container.log, container.log[-2000:]
        return True

    eventually(has_started, 60)
    return container


def shell(lab, script):
    code, output = finish(lab, lab.host(), "sh", "-ec", script, options=["--cap-add=NET_RAW"])  # As Docker gives it.
    assert code == 0, output
    return output


def test_it_is_at_most_140_mb_unpacked():
    size = image.size_bytes(image.build())
    print(f"\nThe image is {size / 1e6:.1f} MB unpacked")
    assert size <= 140e6


def test_its_labels_name_both_versions():
    labels = image.inspect(image.build())["Labels"]
    assert labels["org.opencontainers.image.title"] == "containerboot"
    assert labels["org.opencontainers.image.version"] == __version__
    assert labels["org.opencontainers.image.revision"] == image.COMMIT
    assert labels["containerboot.tailscale.version"] == f"v{parts.NEW}"


def test_its_python_is_the_one_that_the_lab_tests(lab):
    assert shell(lab, "python3 --version").startswith(f"Python {parts.PYTHONS['image-python']}.")


def test_it_has_the_layout_that_users_rely_on(lab):
    output = shell(
        lab,
        """
        for tool in sh sysctl wget ip ss ping nslookup nft containerboot containerbootctl; do command -v $tool; done
        ls -L /usr/local/bin/containerboot /usr/local/bin/tailscale /usr/local/bin/tailscaled /tailscale/run.sh
        ls /opt/containerboot/lib/*/site-packages/containerboot/__pycache__/init.*.pyc
        grep -q "BEGIN CERTIFICATE" /etc/ssl/certs/ca-certificates.crt
        grep -q "BSD 3-Clause" /opt/tailscale/LICENSE; test -s /opt/tailscale/NOTICES.md
        test -s /usr/share/doc/busybox/copyright; test -x "$(getent passwd root | cut -d: -f7)"
        test "$(stat -c %a /tmp)" = 1777
        for compiler in cc gcc go; do if command -v $compiler; then exit 1; fi; done
        ping -c 1 127.0.0.1; ip -json link show lo
        iptables --version; ip6tables --version; grep SigBlk /proc/self/status
        """,
    )
    assert output.count("(legacy)") == 2
    assert "SigBlk:\t0000000000000000" in output
    assert finish(lab, lab.host(), "tailscaled", "--version")[1].startswith(f"{parts.NEW}\n")
    assert finish(lab, lab.host(), "tailscale", "version")[1].startswith(f"{parts.NEW}\n")


def test_a_scanner_finds_debian_13_and_the_owner_of_every_program_and_library(lab):
    assert 'VERSION_ID="13"' in shell(lab, "cat /etc/os-release")
    packages = shell(lab, "sed -n 's/^Package: //p' /var/lib/dpkg/status").split()
    assert {"libc6", "libssl3t64", "busybox", "iptables", "python3"} <= set(packages)
    owned = shell(lab, "cat /var/lib/dpkg/info/*.list").splitlines()
    files = shell(lab, "find /usr/bin /usr/sbin /usr/lib -type f ! -name '*.pyc'").splitlines()
    assert set(files) - set(owned) == set()
    assert "kubernetes-" in shell(lab, "ls -d /opt/containerboot/lib/*/site-packages/*.dist-info")


def test_every_module_of_the_package_can_be_imported(lab):
    sources = sorted((parts.CHECKOUT / "containerboot").rglob("[!_]*.py"))
    modules = [".".join(path.relative_to(parts.CHECKOUT).with_suffix("").parts) for path in sources]
    assert shell(lab, f"/opt/containerboot/bin/python -c 'import {', '.join(modules)}'") == ""


def test_the_health_check_fails_until_the_node_has_joined(lab):
    pod = lab.sidecar()
    with lab.control.outage():
        container = run(lab, pod)
        eventually(lambda: "connection refused" in container.log, 60)
        assert not container.is_healthy()
    eventually(container.is_healthy, 60, 1)


def test_the_health_check_passes_in_a_container_that_was_given_another_command(lab):
    container = lab.own(ImageContainer(lab.host(), "sh", "-c", "echo running; exec sleep 120"))
    eventually(lambda: "running" in container.log, 60)
    assert container.is_healthy()


def test_the_health_check_and_a_plain_health_need_no_python(lab):
    container = start(lab, lab.sidecar())
    assert container.exec("rm", "/opt/containerboot/bin/python").returncode == 0
    assert container.is_healthy()
    assert container.exec("containerbootctl", "health").stdout == "ok\n"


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
    assert container.exec("containerbootctl", "health").returncode == 0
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


def test_it_is_an_operator_proxy_that_counts_packets_and_runs_every_command(lab, firewall):
    backend, client = lab.backend(), lab.node()
    pod = lab.proxy(
        version=parts.NEW, TS_DEST_IP=backend.ipv4, TS_DEBUG_FIREWALL_MODE=firewall, TS_ENABLE_METRICS="true"
    )
    container = start(lab, pod, options=["--privileged"])
    assert_reaches(client, pod.device.ipv4, backend)
    assert pod.secret["device_fqdn"] == pod.device.fqdn
    assert "_machinekey" in pod.secret.read()
    assert json.loads(container.exec("containerbootctl", "status", "--json").stdout)["forwards"][0]["packets"] >= 2
    add_proxy(lab.namespace, "other")
    lab.namespace.grant(pod.account, [{"apiGroups": [""], "resources": ["pods", "secrets"], "verbs": ["list"]}])
    why = container.exec("containerbootctl", "why", "other")
    assert why.returncode == 3 and "no permission to list ingresses" in why.stderr
    for command in sorted(set(NAMES) - {"why"}):
        done = container.exec("containerbootctl", command)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    metrics = container.exec("wget", "-qO-", "http://127.0.0.1:9002/metrics").stdout
    assert "containerboot_ready 1" in metrics and f'commit="{image.COMMIT}"' in metrics
    assert (
        container.exec("containerboot", "--version").stdout == f"containerboot {__version__} (commit {image.COMMIT})\n"
    )


def test_it_moves_a_running_udp_flow_to_a_new_backend(lab, firewall):
    first, second, client = lab.backend("first"), lab.backend("second"), lab.node()
    pod = lab.ingress_replica(version=parts.NEW, TS_DEBUG_FIREWALL_MODE=firewall)
    pod.proxies.put("ingress-config.json", {"svc:db": ingress_entry((SERVICE, first.ipv4))})
    start(lab, pod, options=["--privileged"])
    assert_moves_a_flow(lab, pod, client, first, second)
    services = pod.proxies.files["ingress-config.json"]
    eventually(lambda: pod.secret.json("ingress-config.json")["configs"] == services)


def test_its_kill_switch_works_with_the_capabilities_that_the_recipe_gives(lab, firewall):
    internet, gate = lab.own(Internet(lab)), exit_node(lab)
    env = {"TS_USERSPACE": "false", "TS_DEBUG_FIREWALL_MODE": firewall, "CONTAINERBOOT_KILL_SWITCH": "true"}
    pod = lab.sidecar(extra_args="--exit-node=gate", **env)
    container = start(lab, pod, options=["--cap-add=NET_ADMIN,NET_RAW", "--device=/dev/net/tun"])
    eventually(lambda: request(pod, internet.ipv4, PORT).headers["Seen-From"] == gate.ipv4)
    assert container.stop() == 0
    with pytest.raises(TimeoutError):
        request(pod, internet.ipv4, PORT)


def test_the_health_check_passes_under_a_wrapper_script_that_exports_ts_socket(lab):
    pod = lab.sidecar()
    env = {name: value for name, value in pod.env.items() if name != "PATH"}
    script = "export TS_SOCKET=/dev/shm/mine.sock; exec containerboot"
    container = lab.own(ImageContainer(pod, "sh", "-c", script, env=env))
    eventually(lambda: STARTED in container.log, 60)
    assert container.is_healthy()
    assert container.exec("tailscale", "down").returncode == 0
    eventually(lambda: not container.is_healthy())


def test_make_image_makes_the_name_that_the_readme_uses():
    image.make_bases()
    options = [*image.BUILD[1:], *image.lent_volumes()]
    options += [f"--build-arg=BASE_IMAGE={image.BASE}", f"--build-arg=GO_IMAGE={image.GO_BASE}"]
    argv = ["make", "image", f"ENGINE={' '.join(image.podman())}", f"ARGS={' '.join(options)}"]
    parts.step("make image", argv, cwd=parts.CHECKOUT)
    name = re.search(r"image: (\S+/containerboot:\S+)", (parts.CHECKOUT / "README.md").read_text())[1]
    assert image.inspect(name)["Labels"]["org.opencontainers.image.version"] == __version__


def built_from(recipe, *options):
    name, directory = f"localhost/{recipe}:lab", parts.CHECKOUT / "examples/images"
    options = [f"--build-arg=IMAGE={image.build()}", f"--build-arg=BASE_IMAGE={image.BASE}", *options]
    argv = image.podman(*image.BUILD, *options, f"--file={directory / recipe}.Dockerfile", f"--tag={name}", directory)
    parts.step(f"Building {recipe}", argv)
    return name


def joins(lab, name):
    env = {name: value for name, value in lab.sidecar().env.items() if name != "PATH"}
    container = lab.own(ImageContainer(lab.pods[-1], env=env, image=name))
    eventually(lambda: STARTED in container.log, 60)
    assert container.exec("containerbootctl", "status").returncode == 0
    assert lab.pods[-1].device.ipv4 in container.exec("tailscale", "status").stdout
    return container


def test_the_recipe_adds_packages_to_the_image_and_apk_names_that_recipe(lab):
    container = joins(lab, built_from("with-a-package", "--build-arg=PACKAGES=bash curl jq wget"))
    done = container.exec(
        "bash", "-c", "curl -sS http://127.0.0.1:9002/healthz | jq -R .; wget --version; busybox true"
    )
    assert (done.returncode, done.stdout.split()[:3]) == (0, ['"ok"', "GNU", "Wget"]), done.stderr
    assert "with-a-package.Dockerfile" in container.exec("apk", "add", "curl").stderr


def test_the_recipe_copies_the_programs_into_an_apps_image(lab):
    container = joins(lab, built_from("into-an-app"))
    assert container.exec("rm", "-r", "/opt/containerboot").returncode == 0
    assert "needs /opt/containerboot from its image" in container.exec("containerboot").stderr
