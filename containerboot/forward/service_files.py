"""A ProxyGroup's files. One that is absent or empty means no services."""

import re

from containerboot.base.errors import Refused
from containerboot.base.mounted import MountedFile
from containerboot.forward.services import EgressService, IngressService, Services, parse_egress, parse_ingress
from containerboot.settings.model import Settings

EGRESS_SETTING = "TS_EGRESS_PROXIES_CONFIG_PATH"


def ingress_file(settings: Settings) -> MountedFile[Services[IngressService]]:
    return MountedFile("TS_INGRESS_PROXIES_CONFIG_PATH", settings.ingress_path, parse_ingress)


def egress_file(settings: Settings) -> MountedFile[Services[EgressService]]:
    return MountedFile(EGRESS_SETTING, settings.egress_path, parse_egress)


def pings_file(settings: Settings) -> MountedFile[int]:
    """Return the file that says how many health checks must miss this Pod before its traffic counts as moved."""
    return MountedFile(EGRESS_SETTING, f"{settings.egress_dir.rstrip('/')}/hep-pings", _parse_pings)


def _parse_pings(raw: bytes, last: int | None) -> int | None:
    text = raw.decode("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"([+-]?[0-9]{1,9})?", text):
        raise Refused("it is not a number")
    return max(0, int(text)) if text else None
