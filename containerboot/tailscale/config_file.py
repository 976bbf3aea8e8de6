"""Finding and loading tailscaled's config file."""

import os

from containerboot.base import log
from containerboot.base.errors import Fatal
from containerboot.base.mounted import MountedFile
from containerboot.tailscale.config_model import DaemonConfig, config_files, parse_daemon_config
from containerboot.tailscale.generations import Generation, release_with

CONFIG_DIR = "TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR"


def load_config_file(directory: str, generation: Generation) -> MountedFile[DaemonConfig]:
    """Load the config file that suits this tailscaled. At a start there is no last good one, so a fault is fatal."""

    def parse(raw: bytes, last: DaemonConfig | None) -> DaemonConfig:
        config = parse_daemon_config(raw, generation)
        log.hide(config.auth_key)
        return config

    file = MountedFile(CONFIG_DIR, os.path.join(directory, _choose(directory, generation)), parse, is_required=True)
    if file.load().value is None:
        raise Fatal(f"{file.problem(file.loaded.why)} Correct the file.")
    return file


def _choose(directory: str, generation: Generation) -> str:
    where = f"{CONFIG_DIR}={directory}"
    try:
        with os.scandir(directory) as entries:
            names = config_files(entry.name for entry in entries if not entry.is_dir())
    except OSError as error:
        raise Fatal(f"{where} cannot be listed: {error.strerror}. Mount the directory with the config there.") from None
    if (chosen := generation.choose_config(names)) is not None:
        return names[chosen]
    fix = f"Its {names[min(names)]} needs an image with Tailscale {release_with(min(names))}" if names else "Add one"
    raise Fatal(
        f"{where} has no cap-N.hujson with N up to {generation.capability}, this tailscaled's capability version."
        f" {fix}."
    )
