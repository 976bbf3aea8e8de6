"""The flags that the environment set at the last start, kept beside the state."""

import os

import msgspec

from containerboot.base import files, log
from containerboot.base.errors import Refused
from containerboot.settings.model import Settings

RECORD_FILE = "containerboot-flags.json"


def record_path(settings: Settings) -> str:
    """Empty if state is not in a directory."""
    in_directory = settings.state_dir and not settings.kube_secret and not settings.state_is_in_memory
    return os.path.join(settings.state_dir, RECORD_FILE) if in_directory else ""


def read_record(path: str, in_secret: bytes | None) -> dict[str, str]:
    try:
        return msgspec.json.decode((files.read_file(path) if path else in_secret) or b"{}", type=dict[str, str])
    except (Refused, msgspec.DecodeError, UnicodeDecodeError):
        log.warning("The record of the last start's flags is damaged, so flags dropped since then stay in force.")
        return {}


def write_record(path: str, encoded: bytes | None) -> None:
    try:
        files.replace_file(path, encoded)
    except Refused as error:
        log.warning(f"{error}. A flag that is dropped later will stay in force.")
