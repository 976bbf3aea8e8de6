"""The images and their index as files, in the layout that crane pushes.

They have Docker's media types, since podman reads a HEALTHCHECK only from those. In that format it also records the ID
of the container that it built in, so the config is written again here, without what differs from build to build.
"""

import gzip
import hashlib
import json
from pathlib import Path
from typing import Any

Descriptor = dict[str, Any]
_TYPE = "application/vnd.docker."


class Layout:
    def __init__(self, directory: Path) -> None:
        self.directory, self._blobs = directory, directory / "blobs/sha256"
        self._blobs.mkdir(parents=True)
        (directory / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def add_image(self, exported: Path) -> Descriptor:
        """Add an image that podman has pushed to `dir:`, with its layers not compressed."""

        def content(descriptor: Descriptor) -> bytes:
            return (exported / str(descriptor["digest"]).removeprefix("sha256:")).read_bytes()

        manifest = json.loads((exported / "manifest.json").read_bytes())
        built = json.loads(content(manifest["config"]))
        platform = {name: built[name] for name in ("architecture", "os")}
        config = platform | {name: built[name] for name in ("created", "rootfs")}
        config["config"] = {name: value for name, value in built["config"].items() if name not in ("Hostname", "Image")}
        layers = [
            self._add("image.rootfs.diff.tar.gzip", gzip.compress(content(each), mtime=0))
            for each in manifest["layers"]
        ]
        stored = self._add("container.image.v1+json", _encoded(config))
        return self._add_manifest("distribution.manifest.v2+json", config=stored, layers=layers) | {
            "platform": platform
        }

    def add_index(self, images: list[Descriptor]) -> Descriptor:
        index = self._add_manifest("distribution.manifest.list.v2+json", manifests=images)
        (self.directory / "index.json").write_bytes(_encoded({"schemaVersion": 2, "manifests": [index]}))
        return index

    def _add_manifest(self, kind: str, **fields: object) -> Descriptor:
        return self._add(kind, _encoded({"schemaVersion": 2, "mediaType": _TYPE + kind, **fields}))

    def _add(self, kind: str, content: bytes) -> Descriptor:
        digest = hashlib.sha256(content).hexdigest()
        (self._blobs / digest).write_bytes(content)
        return {"mediaType": _TYPE + kind, "size": len(content), "digest": f"sha256:{digest}"}


def _encoded(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
