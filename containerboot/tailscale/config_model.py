"""tailscaled's own config file, and the choice among its versions."""

import re
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from containerboot.base.documents import Fields, parse_document
from containerboot.base.errors import Refused

_FIELDS = Fields(("Version", "AuthKey", "Locked"))


class DaemonConfig(Struct, frozen=True):
    raw: bytes
    plain: bytes  # The same as strict JSON.
    auth_key: str
    locked: bool

    def __repr__(self) -> str:
        return "DaemonConfig(<hidden>)"

    @property
    def daemon_can_read(self) -> bool:
        """tailscaled takes comments and trailing commas, but no byte order mark, UTF-16 or unended last comment."""
        ends_well = self.raw.endswith(b"\n") or self.raw.rstrip().endswith(b"}")
        return self.raw.lstrip()[:1] in (b"{", b"/") and b"\0" not in self.raw and ends_well


def parse_daemon_config(raw: bytes) -> DaemonConfig:
    document = parse_document(raw)
    if document is None:
        raise Refused("it is empty")
    fields = _FIELDS.respell(document, "the top level")
    if fields.get("Version") != "alpha0":
        raise Refused('it lacks "Version": "alpha0"')
    auth_key = fields.get("AuthKey") or ""
    if not isinstance(auth_key, str):
        raise Refused("its AuthKey is not text")
    return DaemonConfig(raw, msgspec.json.encode(document), auth_key, fields.get("Locked") not in (False, "false"))


def choose_config_file(names: Iterable[str], capability: int) -> str | None:
    """The newest `cap-N.hujson` that this tailscaled understands."""
    versions = {int(match[1]): name for name in names if (match := re.fullmatch(r"cap-([0-9]{1,9})\.hujson", name))}
    usable = [version for version in versions if version <= capability]
    return versions[max(usable)] if usable else None
