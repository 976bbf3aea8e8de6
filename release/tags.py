"""Which tags a release gets, and whether it may have them."""

import json
import re
import subprocess

from release.settings import Refused


def tags_for(version: str, tailscale: str, usual_tailscale: str) -> list[str]:
    """The short tag is the one that the examples name, so another Tailscale than the Dockerfile's must not move it."""
    whole = f"{version}-tailscale{tailscale.removeprefix('v')}"
    return [whole, version] if tailscale == usual_tailscale else [whole]


def check_tag_is_free(tagged: str, commit: str, *, may_be_new: bool) -> None:
    """The same commit may be released again, as for Debian's security updates.

    Quay and others answer 401 for a repository that does not exist yet. A login that is wrong then fails the push.
    """
    found = subprocess.run(["crane", "config", tagged], capture_output=True, text=True)
    absent = "_UNKNOWN|NOT_FOUND|404 Not Found" + ("|UNAUTHORIZED|DENIED|401 Unauthorized" if may_be_new else "")
    if found.returncode and not re.search(absent, found.stderr):
        raise Refused(f"REGISTRY cannot be read: {found.stderr.strip()}. Check its name, and `crane auth login`.")
    labels = {} if found.returncode else json.loads(found.stdout)["config"].get("Labels") or {}
    if (released := labels.get("org.opencontainers.image.revision", commit)) != commit:
        raise Refused(f"{tagged} is already the release of {released}. Raise __version__ in containerboot/__init__.py.")
