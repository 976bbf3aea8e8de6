"""tailscaled's own config file."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from containerboot.base.addresses import EXIT_ROUTES
from containerboot.base.documents import Fields, parse_document, type_name
from containerboot.base.errors import Refused, shown
from containerboot.settings.values import closest
from containerboot.tailscale.flag_prefs import flags_in_config, undoing_fields
from containerboot.tailscale.generations import Generation


class DaemonConfig(Struct, frozen=True):
    plain: bytes  # As strict JSON, for the copy that tailscaled reads.
    auth_key: str
    locked: bool
    routes: tuple[str, ...]
    has_exit_node: bool = False
    accepts_dns: bool = False
    services: frozenset[str] = frozenset()
    flags: frozenset[str] = frozenset()  # Those of the CLI that its fields stand for.
    allows_lan: bool = False
    server: str = ""

    def __repr__(self) -> str:
        return "DaemonConfig(<hidden>)"

    def without(self, services: frozenset[str]) -> "DaemonConfig":
        """Return the config with these Services not advertised."""
        if self.services.isdisjoint(services):
            return self
        kept = self.services - services
        document = msgspec.json.decode(self.plain)
        fields = {
            name: sorted(kept) if name.lower() == "advertiseservices" else each for name, each in document.items()
        }
        return msgspec.structs.replace(self, plain=msgspec.json.encode(fields), services=kept)

    def undoing(self, flags: Iterable[str]) -> bytes:
        """Return the config with a field for each of these flags that it leaves out, which gives that its default."""
        document = {name: value for name, value in msgspec.json.decode(self.plain).items() if value is not None}
        present = {name.lower() for name in document}
        absent = {name: value for name, value in undoing_fields(flags).items() if name.lower() not in present}
        return msgspec.json.encode(document | absent)


def parse_daemon_config(raw: bytes, generation: Generation) -> DaemonConfig:
    document = parse_document(raw)
    if document is None:
        raise Refused("it is empty")
    known = generation.config_fields
    fields = Fields(known).respell(document, "the top level")
    if fields.get("Version") != "alpha0":
        raise Refused('it lacks "Version": "alpha0"')
    for name, value in fields.items():
        if name not in known and not generation.is_newer_than_known:
            guess = closest(name, list(known), 0.75)
            fix = f"Write {guess}" if guess else "Remove it"
            raise Refused(f"it has {shown(name)}, which this tailscaled does not know. {fix}")
        if value is not None and not isinstance(value, kind := known.get(name, object)):
            raise Refused(f"its {name} is {type_name(value)}, not {type_name(kind())}")
    is_locked = fields.get("Locked") not in (False, "false")
    wishes = _routes(fields), bool(fields.get("ExitNode")), fields.get("AcceptDNS") in (True, "true")
    services = frozenset(name if isinstance(name, str) else "" for name in fields.get("AdvertiseServices") or ())
    plain = msgspec.json.encode(document)
    flags = flags_in_config(fields, _routes(fields))
    allows_lan = fields.get("AllowLANWhileUsingExitNode") in (True, "true")
    server = str(fields.get("ServerURL") or "")
    return DaemonConfig(plain, fields.get("AuthKey") or "", is_locked, *wishes, services, flags, allows_lan, server)


def _routes(fields: dict[str, Any]) -> tuple[str, ...]:
    listed = [str(route) for route in fields.get("AdvertiseRoutes") or ()]
    return (*listed, *(EXIT_ROUTES if fields.get("AdvertiseExitNode") in (True, "true") else ()))


def config_files(names: Iterable[str]) -> dict[int, str]:
    """Return the names of the form `cap-N.hujson`, by N."""
    return {int(match[1]): name for name in names if (match := re.fullmatch(r"cap-([0-9]{1,9})\.hujson", name))}
