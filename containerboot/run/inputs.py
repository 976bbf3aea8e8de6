"""The files that the settings name."""

import os
from typing import TYPE_CHECKING

from containerboot.base import files, log
from containerboot.base.errors import Fatal, Refused
from containerboot.settings.model import Settings

if TYPE_CHECKING:
    from containerboot.serve.model import ServeConfig
    from containerboot.tailscale.config_model import DaemonConfig

CONFIG_DIR = "TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR"


def inline_serve_config(settings: Settings) -> "ServeConfig | None":
    from containerboot.serve.model import parse_serve

    try:
        return parse_serve(settings.serve_config.encode())
    except Refused as error:
        raise Fatal(
            f"TS_SERVE_CONFIG holds JSON that cannot be used: {error}. Correct it, or give a file's path."
        ) from None


def choose_daemon_config(settings: Settings, capability: int) -> str:
    from containerboot.tailscale.config_model import choose_config_file

    where = f"{CONFIG_DIR}={settings.config_dir}"
    try:
        with os.scandir(settings.config_dir) as entries:
            name = choose_config_file([entry.name for entry in entries if not entry.is_dir()], capability)
    except OSError as error:
        raise Fatal(f"{where} cannot be listed: {error.strerror}. Mount the directory with the config there.") from None
    if name is None:
        raise Fatal(
            f"{where} has no cap-N.hujson with N up to {capability}, this tailscaled's capability version. Add one."
        )
    return os.path.join(settings.config_dir, name)


def read_daemon_config(path: str) -> "DaemonConfig":
    from containerboot.tailscale.config_model import parse_daemon_config

    try:
        raw = files.read_file(path)
        if raw is None:
            raise Refused(files.why_absent(path))
        config = parse_daemon_config(raw)
    except Refused as error:
        raise Fatal(f"{CONFIG_DIR}: {path} cannot be used: {error}. Correct the file.") from None
    log.hide(config.auth_key)
    return config
