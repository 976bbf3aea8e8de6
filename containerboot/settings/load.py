"""The settings of this process, and the secrets that they name. Nothing here changes anything."""

import os
from collections.abc import Iterator, Mapping

from containerboot.base import files, host, limits, log, programs
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.settings.flags import Flag, parse_help
from containerboot.settings.login import Credential
from containerboot.settings.model import Settings, parse_settings
from containerboot.settings.values import Hidden

USUAL_STATE_DIR = "/var/lib/tailscale"


def load_settings(environ: Mapping[str, str]) -> Settings:
    settings = parse_settings(environ, _cli_flags)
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
        is_pipe = os.path.exists(credential.path) and not os.path.isfile(credential.path)
        if credential.reference and (is_pipe or not credential.path):
            continue
        try:
            read_credential(credential)
        except Fatal as error:
            yield str(error)


def _cli_flags() -> dict[str, Flag]:
    """The flags that the installed CLI lists; none if it cannot be asked."""
    try:
        return parse_help(
            *(programs.run(["tailscale", command, "--help"], with_stderr=True) for command in ("up", "set"))
        )
    except Transient:
        return {}
