"""`make release-test`: a real release into a registry on loopback, and what a careful owner then does with it."""

import io
import json
import os
import re
import socket
import subprocess
import tarfile
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from containerboot import __version__
from tests.engines import tools
from tests.lab import image, parts
from tests.lab.container import STARTED
from tests.lab.traffic import PORT, assert_reaches, request, tcp_name
from tests.lab.world import end
from tests.release import emulation
from tests.release.virtual_machine import VirtualMachine
from tests.support.waiting import eventually

pytestmark = [pytest.mark.image, pytest.mark.timeout(5400)]

SOURCE, SNAPSHOT = "https://forge.lab.test/team/containerboot", "20261201T000000Z"
ARCHITECTURES = ("amd64", "arm64")
TAG = f"{__version__}-tailscale{parts.NEW}"


class Snapshots(BaseHTTPRequestHandler):
    """Has the paths of Debian's snapshot archive, and sends each request on to the usual mirror."""

    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(302)
        self.send_header("Location", "http://deb.debian.org" + self.path.replace(f"/{SNAPSHOT}/", "/"))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


class Workshop:
    """A registry with both base images, a key, and the tools."""

    def __init__(self, directory):
        image.make_bases()
        programs = parts.from_conda("release-tools", "cosign", ["syft", "cosign", "crane"], "It comes from conda-forge")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        storage = {"filesystem": {"rootdirectory": str(directory / "registry")}}
        config = directory / "registry.yaml"
        config.write_text(json.dumps({"version": 0.1, "storage": storage, "http": {"addr": self.address}}))
        with open(directory / "registry.log", "w") as log:
            argv = [tools.debian() / "usr/bin/docker-registry", "serve", config]
            self._registry = subprocess.Popen(argv, stdout=log, stderr=log)
        self.snapshots = ThreadingHTTPServer(("127.0.0.1", 0), Snapshots)
        self.snapshots.asked = []
        threading.Thread(target=self.snapshots.serve_forever, daemon=True).start()
        self.directory = directory
        self.env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "COSIGN_PASSWORD": os.urandom(8).hex()}
        eventually(lambda: self.sh(f"crane catalog {self.address}") == "")
        self.sh("cosign generate-key-pair")
        self.base = self._push_bases()

    def sh(self, script, **variables):
        options = {"cwd": self.directory, "env": self.env | variables, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-ec", f"set -o pipefail\n{script}"], **options)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout.strip()

    def _push_bases(self):
        base = f"{self.address}/debian"
        path = f"--change=ENV=PATH=/usr/local/bin:{parts.SYSTEM_PATH}"
        if subprocess.run(image.podman("image", "exists", arm64 := f"{image.BASE}-arm64")).returncode:
            parts.step("Importing it", image.podman("import", "--arch=arm64", path, emulation.debian_base(), arm64))
        for name, local in zip(ARCHITECTURES, (image.BASE, arm64), strict=True):
            parts.step("Pushing a base", image.podman("push", "--tls-verify=false", local, f"{base}:{name}"))
        self.sh(f"crane index append -m {base}:amd64 -m {base}:arm64 -t {base}:both")
        return f"{base}@{self.sh(f'crane digest {base}:both')}"

    def make_release(self, team):
        # The build's own user namespace cannot mount what podman has stored outside it.
        store = [f"--root={parts.CACHE / 'podman-release'}", "--runroot=/run/containerboot-lab-release"]
        podman = ["podman", *store, "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none"]
        build = ["--isolation=chroot", "--tls-verify=false", *image.LIMITS, *image.lent_volumes()]
        go_base = f"{self.address}/go:lab"
        parts.step("Pushing Go's base", image.podman("push", "--tls-verify=false", image.GO_BASE, go_base))
        settings = {
            "REGISTRY": f"{self.address}/{team}",
            "SOURCE_URL": SOURCE,
            "COSIGN_KEY": self.directory / "cosign.key",
            "BASE_IMAGE": self.base,
            "GO_IMAGE": go_base,
            "DEBIAN_SNAPSHOT": SNAPSHOT,
            "DEBIAN_SNAPSHOT_URL": f"http://127.0.0.1:{self.snapshots.server_port}",
            "PODMAN": " ".join(podman),
            "ARGS": " ".join(build),
        }
        argv = [*emulation.with_arm64(), "make", "--silent", "release", *(f"{k}={v}" for k, v in settings.items())]
        with open(log := self.directory / f"{team}.log", "w") as errors:
            done = subprocess.run(
                argv, cwd=parts.CHECKOUT, env=self.env, stdout=subprocess.PIPE, stderr=errors, text=True
            )
        assert done.returncode == 0, log.read_text()[-4000:]
        return done.stdout.strip()

    def of_one(self, released, architecture):
        digest = self.sh(f"crane digest --platform=linux/{architecture} {released}")
        return f"{released.partition(f':{TAG}')[0]}@{digest}"

    def close(self):
        self.snapshots.shutdown()
        end(self._registry)


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    with closing(Workshop(tmp_path_factory.mktemp("release"))) as workshop:
        yield workshop


@pytest.fixture(scope="module")
def released(workshop):
    name = workshop.make_release("first")
    print(f"\nReleased {name}")
    assert re.fullmatch(rf"{workshop.address}/first/containerboot:{TAG}@sha256:[0-9a-f]{{64}}", name)
    assert workshop.sh(f"crane digest {workshop.address}/first/containerboot:{__version__}") == name.partition("@")[2]
    return name


@pytest.fixture(scope="module")
def files(workshop, released):
    """A directory of each architecture's."""
    for each in ARCHITECTURES:
        workshop.sh(f"mkdir {each}; crane export {workshop.of_one(released, each)} - | tar -x -C {each}")
    return {each: workshop.directory / each for each in ARCHITECTURES}


def commands_of_the_manual():
    section = (parts.CHECKOUT / "SECURITY.md").read_text().partition("\n## Verify")[2].partition("\n## ")[0]
    return re.findall(r"(?s)```sh\n(.*?)```", section)


def head():
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=parts.CHECKOUT, text=True).strip()


def test_the_manuals_commands_verify_the_signature_and_each_bill_of_materials(workshop, released):
    signature, bill = commands_of_the_manual()
    assert released.partition("@")[2] in workshop.sh(signature, IMAGE=released.partition("@")[0])
    for architecture in ARCHITECTURES:
        workshop.sh(signature, IMAGE=workshop.of_one(released, architecture))
        workshop.sh(bill.replace("linux/amd64", f"linux/{architecture}"), IMAGE=released.partition("@")[0])
        listed = (workshop.directory / "sbom.json").read_text()
        for package in (
            "deb/debian/libc6",
            "deb/debian/musl",
            "pypi/kubernetes",
            "pypi/pyroute2",
            "golang/tailscale.com",
        ):
            assert f'"pkg:{package}@' in listed
        assert f"arch={architecture}" in listed and "pkg:golang/golang.org/x/crypto@" in listed


def test_an_image_that_was_changed_or_another_key_fails_the_check(workshop, released):
    signature, bill = commands_of_the_manual()
    changed = released.partition(f":{TAG}")[0] + ":changed"
    workshop.sh(f"crane mutate --platform=linux/amd64 --env=TS_DEBUG=1 --tag={changed} {released}")
    for commands in (signature, bill):
        with pytest.raises(AssertionError, match=r"no (signatures|matching attestations)"):
            workshop.sh(commands, IMAGE=changed)
    with pytest.raises(AssertionError, match="verif"):
        workshop.sh(f"mkdir other; cd other; cosign generate-key-pair; {signature}", IMAGE=released)


def test_it_names_its_commit_and_source_and_holds_no_placeholder(workshop, released, files):
    for architecture, root in files.items():
        config = json.loads(workshop.sh(f"crane config {workshop.of_one(released, architecture)}"))
        labels = config["config"]["Labels"]
        assert (config["architecture"], config["config"]["Healthcheck"]["Test"][0]) == (architecture, "CMD-SHELL")
        named = [labels[f"org.opencontainers.image.{name}"] for name in ("version", "revision", "source")]
        assert named == [__version__, head(), SOURCE]
        alerts = (root / "usr/share/containerboot/alerts.yaml").read_text()
        links = re.findall(r"runbook_url: (\S+)", alerts)
        assert links and all(link.startswith(f"{SOURCE}/src/commit/{head()}/docs/") for link in links)
        assert "example.com" not in alerts + json.dumps(config)


def test_debians_packages_come_from_the_snapshot(workshop, released):
    for architecture in ARCHITECTURES:
        assert any(re.search(rf"/nftables_.*_{architecture}.deb", path) for path in workshop.snapshots.asked)
    assert all(f"/{SNAPSHOT}/" in path for path in workshop.snapshots.asked)


def test_pulled_by_its_digest_it_carries_a_request_and_is_under_140_mb(workshop, released, lab):
    by_digest = released.replace(f":{TAG}", "")
    parts.step("Pulling it", image.podman("pull", "--tls-verify=false", by_digest))
    print(f"\nThe release for amd64 is {image.size_bytes(by_digest) / 1e6:.1f} MB unpacked")
    assert image.size_bytes(by_digest) <= 140e6
    backend, client = lab.backend(), lab.node()
    pod = lab.sidecar("app", CONTAINERBOOT_SERVE=f"tcp:80={backend.ipv4}:{PORT}")
    env = {name: value for name, value in pod.env.items() if name != "PATH"}
    container = lab.own(image.ImageContainer(pod, env=env, image=by_digest))
    eventually(lambda: tcp_name(client, pod.device.ipv4, 80) == "backend", 60)
    eventually(container.is_healthy)
    assert container.exec("containerboot", "--version").stdout == f"containerboot {__version__} (commit {head()})\n"


def boot(lab, files, **env):
    env = {name: value for name, value in lab.sidecar("arm", **env).env.items() if name != "PATH"}
    machine = lab.own(VirtualMachine(lab, files["arm64"], env))
    eventually(lambda: STARTED in machine.log or machine.process.poll() is not None, 400, 1)
    assert STARTED in machine.log and "This is aarch64" in machine.log
    eventually(lambda: request(lab.world, machine.ipv4, 9002, "/readyz").status == 200, 60, 1)
    return machine


def test_on_arm64_a_userspace_sidecar_logs_in_and_serves(lab, files):
    backend, client = lab.backend(), lab.node()
    boot(lab, files, CONTAINERBOOT_SERVE=f"tcp:80={backend.ipv4}:{PORT}")
    eventually(lambda: tcp_name(client, lab.control.device("arm").ipv4, 80) == "backend", 60)


def test_on_arm64_the_kernel_forwards(lab, files, firewall):
    backend, client = lab.backend(), lab.node()
    machine = boot(lab, files, TS_USERSPACE="false", TS_DEST_IP=backend.ipv4, TS_DEBUG_FIREWALL_MODE=firewall)
    assert_reaches(client, lab.control.device("arm").ipv4, backend)
    assert firewall in machine.log


def test_a_tag_is_never_given_to_another_commit(workshop, released):
    label = "--label=org.opencontainers.image.revision=other"
    workshop.sh(
        f"crane mutate {label} --tag={workshop.address}/taken/containerboot:{TAG} {workshop.address}/debian:amd64"
    )
    with pytest.raises(AssertionError, match=r"already the release of other\. Raise __version__"):
        workshop.make_release("taken")


def test_a_second_build_gives_the_same_digests(workshop, released):
    again = workshop.make_release("second")

    def contents(name):
        archive = subprocess.run(["crane", "export", name, "-"], env=workshop.env, capture_output=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            return {(each.name, hash(tar.extractfile(each).read())) for each in tar if each.isfile()}

    for architecture in ARCHITECTURES:
        first, second = (contents(workshop.of_one(name, architecture)) for name in (released, again))
        assert sorted(name for name, _ in first - second) == []
    assert again.partition("@")[2] == released.partition("@")[2]
