"""The images of the engine tests, in a registry that each lab serves on its bridge from one store in the cache."""

import json
from contextlib import closing
from pathlib import Path

from containerboot import __version__
from tests.engines import tools
from tests.lab import image, parts, traffic
from tests.lab.world import BRIDGE4, World, end
from tests.support.waiting import eventually

PORT = 5000
ADDRESS = f"{BRIDGE4}:{PORT}"
OURS = f"registry.example.com/containerboot:{__version__}"
# By their stages in the Dockerfile beside this file.
OTHERS = {
    "tailscale": "tailscale/tailscale:stable",
    "operator": "tailscale/k8s-operator:stable",
    "curl": "curlimages/curl:latest",
    "web": "nginxinc/nginx-unprivileged:stable",
    "pause": "lab/pause:stable",
}


def in_registry(name):
    return f"{ADDRESS}/{name.removeprefix('registry.example.com/')}"


class Registry:
    def __init__(self, world):
        config = world.directory / f"registry-{world.number()}.yaml"
        storage = {"filesystem": {"rootdirectory": str(parts.CACHE / "registry")}}
        config.write_text(json.dumps({"version": 0.1, "storage": storage, "http": {"addr": ADDRESS}}))
        program = tools.debian() / "usr/bin/docker-registry"
        self._process = world.spawn([program, "serve", config], config.with_suffix(".log"))
        eventually(lambda: traffic.request(world, BRIDGE4, PORT, "/v2/").status == 200)

    def close(self):
        end(self._process)


def fill():
    """Fetch the engines, build the checkout's image and the others, and push those."""
    parts.system_tools({"jq": "jq"})
    tools.path()
    built = {OURS: image.build()}
    parts.operator(parts.NEW)
    for stage, name in OTHERS.items():
        built[name] = f"localhost/lab-{stage}:lab"
        options = [f"--file={Path(__file__).with_name('Dockerfile')}", f"--target={stage}", f"--tag={built[name]}"]
        options += [f"--build-arg=OUR_IMAGE={image.IMAGE}", f"--build-arg=BASE_IMAGE={image.BASE}"]
        parts.step(f"Building {name}", image.podman(*image.BUILD, *options, parts.tailscale(parts.NEW)))
    with closing(World()) as world, closing(Registry(world)):
        for name, local in built.items():
            push = image.podman("push", "--tls-verify=false", local, in_registry(name))
            parts.step(f"Pushing {name}", ["nsenter", f"--net={world.namespace_path}", *push])
