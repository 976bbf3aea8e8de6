"""The settings and the files that they name, read and checked. Nothing here changes anything."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from containerboot.base import files, host, limits, log
from containerboot.base.errors import Fatal, Refused
from containerboot.settings.login import Credential
from containerboot.settings.model import Settings, parse_settings
from containerboot.settings.values import Hidden
from containerboot.tailscale import process as daemon

if TYPE_CHECKING:
    from containerboot.serve.model import ServeConfig
    from containerboot.tailscale.config_model import DaemonConfig

CONFIG_DIR = "TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR"
USUAL_STATE_DIR = "/var/lib/tailscale"


def load_settings(environ: Mapping[str, str]) -> Settings:
    settings = parse_settings(environ, daemon.cli_flags)
    for credential in settings.login.credentials.values():
        if credential.given:
            log.hide(credential.given.value)
    # Tailscale's entrypoint keeps stray spaces and quotes in this path, so the node's identity may be there.
    if (as_typed := environ.get("TS_STATE_DIR", "")) != settings.state_dir and os.path.isdir(as_typed):
        settings = settings._replace(state_dir=as_typed)
    if settings.kube_secret and not settings.api_server and not os.path.exists(f"{host.SERVICE_ACCOUNT}/token"):
        warning = "TS_KUBE_SECRET has no effect outside Kubernetes. Remove it, and keep state with TS_STATE_DIR."
        settings = settings._replace(kube_secret="", warnings=(*settings.warnings, warning))
    if settings.state_is_in_memory:
        settings = settings._replace(warnings=(*settings.warnings, memory_state_warning()))
    return settings


def memory_state_warning() -> str:
    if host.mount_of(USUAL_STATE_DIR)[0] == USUAL_STATE_DIR:
        fix = f"A volume is mounted on {USUAL_STATE_DIR} but not used: set TS_STATE_DIR={USUAL_STATE_DIR}."
    else:
        fix = "To keep one device, set TS_STATE_DIR to a directory on a volume."
    return f"State is kept in memory, so every restart makes a new device. {fix}"


def read_credential(credential: Credential) -> Hidden:
    if credential.given:
        return credential.given
    try:
        raw = files.read_file(credential.path, limits.CREDENTIAL_BYTES)
        if raw is None:
            raise Refused(files.why_absent(credential.path))
        import json

        value = raw.decode(json.detect_encoding(raw), errors="replace").strip()
        if not value:
            raise Refused("it is empty")
    except Refused as error:
        raise Fatal(
            f"{credential.source} names the file {credential.path}, but {error}. Put the secret there."
        ) from None
    log.hide(value)
    return Hidden(value)


def credential_problems(settings: Settings) -> Iterator[str]:
    for credential in settings.login.credentials.values():
        # Reading a pipe would use up what the CLI needs.
        if credential.cli_reads_path and os.path.exists(credential.path) and not os.path.isfile(credential.path):
            continue
        try:
            read_credential(credential)
        except Fatal as error:
            yield str(error)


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
