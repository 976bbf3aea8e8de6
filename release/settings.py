"""The variables of `make release`, checked before anything is built."""

import re
import shlex
import shutil
from collections.abc import Mapping
from typing import NamedTuple

_FORMS = {
    "REGISTRY": (r"[a-zA-Z0-9.-]+(:[0-9]+)?(/[a-z0-9._-]+)*", "a host and path, such as registry.example.com/team"),
    "SOURCE_URL": (r"https?://[\w.:-]+(/[\w.~-]+)+", "the repository's web address, with no login in it"),
    "COSIGN_KEY": (r".+", "a key from `cosign generate-key-pair`, or any reference that cosign takes"),
}
_OPTIONAL_FORMS = {
    "TAILSCALE_VERSION": (r"v[0-9]+\.[0-9]+\.[0-9]+", "a whole version, such as v1.102.5"),
    "DEBIAN_SNAPSHOT": (r"[0-9]{8}T[0-9]{6}Z", "a moment, such as 20261201T000000Z"),
    "DEBIAN_SNAPSHOT_URL": (r"https?://\S+", "a URL"),
    "BASE_IMAGE": (r"\S+", "an image's name"),
    "GO_IMAGE": (r"\S+", "an image's name"),
}


class Refused(Exception):
    """The release cannot go on. The message has the fix."""


class Settings(NamedTuple):
    repository: str
    source_url: str
    key: str
    build_arguments: dict[str, str]
    podman: list[str]
    build_options: list[str]
    logs_publicly: bool

    def manual_at(self, commit: str) -> str:
        """Return where the repository's files of this commit are on the web."""
        is_blob = re.search("github|gitlab", self.source_url.split("/")[2])  # Otherwise Forgejo or Gitea.
        return f"{self.source_url}/{'blob' if is_blob else 'src/commit'}/{commit}"


def read_settings(environ: Mapping[str, str]) -> Settings:
    given = {name: environ.get(name, "").strip().rstrip("/") for name in _FORMS | _OPTIONAL_FORMS}
    problems = [
        f"{name} {'has the wrong form' if given[name] else 'is not set'}. Give it {meaning}."
        for name, (form, meaning) in (_FORMS | _OPTIONAL_FORMS).items()
        if (given[name] or name in _FORMS) and not re.fullmatch(form, given[name])
    ]
    if (logs_publicly := environ.get("TRANSPARENCY_LOG") or "false") not in ("true", "false"):
        problems.append("TRANSPARENCY_LOG has the wrong form. Give it true or false.")
    podman = shlex.split(environ.get("PODMAN") or "podman")
    tools = ("git", "tar", podman[0], "crane", "syft", "cosign")
    problems += [
        f"{tool} is not on PATH. Install it." for tool in tools if not shutil.which(tool, path=environ.get("PATH"))
    ]
    if problems:
        raise Refused("\n".join(problems))
    return Settings(
        f"{given['REGISTRY']}/containerboot",
        given["SOURCE_URL"].removesuffix(".git"),
        given["COSIGN_KEY"],
        {name: given[name] for name in _OPTIONAL_FORMS if given[name]},
        podman,
        shlex.split(environ.get("ARGS", "")),
        logs_publicly == "true",
    )
