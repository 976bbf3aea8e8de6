"""The settings of this process, and the secrets that they name."""

import os
from collections.abc import Iterator, Mapping
from functools import partial

from containerboot.base import files, host, limits, log, own_process, programs, sockets, sysctls, tun
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.settings import state_volume
from containerboot.settings.flags import Flag, daemon_flag, parse_help
from containerboot.settings.login import Credential
from containerboot.settings.model import DEFAULT_SOCKET, Settings, sink_link
from containerboot.settings.read import parse_settings
from containerboot.settings.values import GO_BOOLEANS, Hidden


def load_settings(environ: Mapping[str, str], *, for_login: bool = False, to_run: bool = False) -> Settings:
    """Return this process's settings, or raise Fatal. `for_login` also refuses what only a saved login gets past.

    `to_run` locks a volume for state that no variable names.
    """

    def may_have_login(settings: Settings) -> bool:
        return not for_login and may_have_saved_login(_with_real_state(settings, environ))

    settings = parse_settings(environ, _cli_flags, may_have_login, partial(_can_have_tunnel, to_run=to_run))
    if lack := _lack_for_loose_kernel_mode(settings, environ):
        settings = parse_settings({**environ, "TS_USERSPACE": "true"}, _cli_flags, may_have_login)
        warning = (
            f"TS_USERSPACE is left at true, as by Tailscale's entrypoint, since this process lacks {lack}."
            " For kernel mode, add that and write TS_USERSPACE=false."
        )
        settings = settings._replace(warnings=(*settings.warnings, warning))
    for credential in settings.login.credentials.values():
        if credential.given:
            log.hide(credential.given.value)
    settings = _with_real_state(settings, environ)
    if to_run and settings.state_dir == state_volume.DIRECTORY:
        if settings.adopts_volume and (why := state_volume.claim(settings)):
            settings = settings._replace(state_dir="", adopts_volume=False, why_volume_is_unused=why)
        elif not settings.adopts_volume and os.path.exists(state_volume.MARKER):
            state_volume.claim(settings)  # So that a container with no variable leaves it alone.
    warnings = [why_state_is_lost(settings)]
    if settings.socket == DEFAULT_SOCKET:
        warnings.append(host.why_neighbours_lack_socket(settings.socket))
    return settings._replace(warnings=(*settings.warnings, *filter(None, warnings)))


def _can_have_tunnel(tunnel: str, *, to_run: bool) -> bool:
    """Return whether kernel mode would work here, and would take no traffic but the container's."""
    if sysctls.is_hosts_network() or not own_process.has_capability(own_process.NET_ADMIN):
        return False
    is_anothers = to_run and sockets.is_running(tunnel) and not sysctls.has_link(sink_link(tunnel))
    if is_anothers or sockets.other_tunnels(tunnel):
        return False
    try:
        (tun.ensure_tun if to_run else tun.check_tun)()  # A device that we may make is not always one that we may open.
    except Refused:
        return False
    return True


def _lack_for_loose_kernel_mode(settings: Settings, environ: Mapping[str, str]) -> str:
    """Return what kernel mode lacks, where Tailscale's entrypoint would run in userspace.

    It does so under TS_USERSPACE=no, and if --tun names userspace-networking as its second choice.
    """
    if settings.userspace or settings.needs_firewall or not environ.get("TS_USERSPACE", "").strip():
        return ""
    has_second_choice = "userspace-networking" in (daemon_flag(settings.daemon_args, "tun") or "").split(",")
    if environ["TS_USERSPACE"] in GO_BOOLEANS and not has_second_choice:
        return ""
    if not own_process.has_capability(own_process.NET_ADMIN):
        return "NET_ADMIN"
    try:
        tun.check_tun()
    except Refused:
        return f"a usable {tun.TUN}"
    return ""


def _with_real_state(settings: Settings, environ: Mapping[str, str]) -> Settings:
    # Tailscale's entrypoint keeps stray spaces and quotes in this path, so the node's identity may be there.
    if (as_typed := environ.get("TS_STATE_DIR", "")) != settings.state_dir and os.path.isdir(as_typed):
        settings = settings._replace(state_dir=as_typed)
    if settings.kube_secret and not settings.api_server and not os.path.exists(f"{host.SERVICE_ACCOUNT}/token"):
        warning = "TS_KUBE_SECRET has no effect outside Kubernetes. Remove it, and keep state with TS_STATE_DIR."
        settings = settings._replace(kube_secret="", warnings=(*settings.warnings, warning))
    if state_volume.is_unnamed_volume(settings):
        if why := state_volume.why_unusable(settings):
            return settings._replace(why_volume_is_unused=why)
        return settings._replace(state_dir=state_volume.DIRECTORY, adopts_volume=True)
    return settings


def may_have_saved_login(settings: Settings) -> bool:
    """Return False only if there is surely no saved login. A Secret is not read this early."""
    if settings.state_is_in_memory:
        return False
    if not settings.state_file:
        return True
    try:
        state = files.read_file(settings.state_file) or b""
    except Refused:
        return True
    return b'"profile-' in state or b'"nonce"' in state  # The second is state that a TPM has sealed.


def why_state_is_lost(settings: Settings) -> str:
    """Return a warning if the node's identity will not outlive this container, and should."""
    if settings.logs_out:
        return ""
    if settings.state_is_in_memory:
        return f"State is kept in memory, so every restart makes a new device. {_how_to_keep_state(settings)}"
    if not settings.state_file:
        return ""
    mount_point, kind = host.mount_of(os.path.dirname(os.path.abspath(settings.state_file)))
    if mount_point != "/" and kind not in ("tmpfs", "ramfs"):
        return ""
    is_named = settings.state_file.startswith(f"{settings.state_dir}/") and settings.state_dir
    place = f"TS_STATE_DIR={settings.state_dir}" if is_named else settings.state_file
    return f"{place} is not on a volume, so the device is lost with the container. Mount a volume there."


def _how_to_keep_state(settings: Settings) -> str:
    directory = state_volume.DIRECTORY
    if daemon_flag(settings.daemon_args, "state"):
        return "To keep one device, remove --state from TS_TAILSCALED_EXTRA_ARGS."
    if settings.why_volume_is_unused:
        return (
            f"The volume on {directory} {settings.why_volume_is_unused}, so it is not used. Give this container a"
            f" volume of its own; or, if that one is, set TS_STATE_DIR={directory}."
        )
    if settings.api_server:
        return "To keep one device, name a Secret in TS_KUBE_SECRET, or set TS_STATE_DIR to a directory on a volume."
    return f"To keep one device, mount a volume on {directory}, or set TS_STATE_DIR to a directory on one."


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
    """Return the flags that the installed CLI lists, or none if it cannot be asked."""
    try:
        return parse_help(
            *(programs.run(["tailscale", command, "--help"], with_stderr=True) for command in ("up", "set"))
        )
    except Transient:
        return {}
