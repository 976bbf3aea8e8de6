"""All that comes before tailscaled: check everything, and only then prepare the host."""

import os
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from containerboot import init
from containerboot.base import files, host, log, own_process, sockets, sysctls, tun
from containerboot.base.addresses import Endpoint, family
from containerboot.base.errors import Fatal, Refused
from containerboot.features.small_mtu.detect import find_small_mtu
from containerboot.forward.families import target_needs
from containerboot.run import late
from containerboot.run.launch import Prepared
from containerboot.settings import load as inputs
from containerboot.settings.model import DEFAULT_BOOT_SECONDS, Settings
from containerboot.tailscale.process import ask_capability_version
from containerboot.tailscale.resolv_conf import accepts_dns, prepare_dns

if TYPE_CHECKING:  # tailscaled's launch waits for every import here. run/late.py has those that only some modes need.
    from containerboot.forward.netfilter import Firewall
    from containerboot.tailscale.config_model import DaemonConfig

TUNNEL_SECONDS = 2  # For the tailscaled of a container that is just ending.


@contextmanager
def collect(problems: list[str], prefix: str = "") -> Iterator[None]:
    """Add a refusal to `problems` and carry on, since each further attempt costs the user a rollout."""
    try:
        yield
    except (Refused, Fatal) as error:
        problems += [f"{prefix}{reason}" for reason in error.args]


class _Checked(NamedTuple):
    preflight_result: late.PreflightResult
    config: "DaemonConfig | None"
    local_listener: socket.socket | None
    health_listener: socket.socket | None


def prepare(settings: Settings) -> Prepared:
    if missing := list(missing_programs()):
        raise Fatal(*missing)
    has_wrapper = own_process.has_wrapper()  # Before we have children of our own.
    checked = _check_start(settings)
    if checked.config:
        settings = settings.for_config_file(has_exit_node=checked.config.has_exit_node)
    # First, since the kill switch reads resolv.conf.
    dns_notices = prepare_dns(settings, is_accepted=accepts_dns(settings, checked.config))
    try:
        if not settings.userspace:
            _prepare_kernel(settings)
        settings, preflight_result = late.install_kill_switch(settings, checked.preflight_result)
    except Refused as error:
        raise Fatal(*error.args) from None
    preflight_result = late.protect_own_routes(settings, preflight_result)
    if small := preflight_result.small_mtu:
        log.info(f"{small}, so {small.with_firewall if preflight_result.firewall else small.without_firewall}")
    return Prepared(
        settings=settings,
        preflight_result=preflight_result,
        config=checked.config,
        local_listener=checked.local_listener,
        health_listener=checked.health_listener,
        dns_notices=dns_notices,
        has_wrapper=has_wrapper,
    )


def _check_start(settings: Settings) -> _Checked:
    """Change nothing, and raise Fatal with every problem that is found."""
    problems = [*socket_problems(settings), *state_owner_problems(settings)]
    for problem in (*state_problems(settings), *inputs.credential_problems(settings)):
        if inputs.may_have_saved_login(settings):
            log.warning(problem)  # A saved login needs neither. People delete the key's file after the first one.
        else:
            problems.append(problem)
    if settings.serve_config_is_inline:
        with collect(problems):
            late.check_inline_serve(settings)

    capability_answer = None
    if settings.config_dir or settings.state_secret:
        with collect(problems):
            capability_answer = ask_capability_version()
    # The CLI takes 12 ms to answer, so the kernel is checked meanwhile. Its problems are still named last.
    kernel_problems: list[str] = []
    firewall = None if settings.userspace else _check_kernel(settings, kernel_problems)
    capability = 0
    config_file = None
    if capability_answer:
        with collect(problems):
            capability = capability_answer()
            if settings.config_dir:
                config_file = late.load_config_file(settings.config_dir, capability)
    config = config_file.loaded.value if config_file else None
    if config:
        problems += settings.config_file_problems(has_exit_node=config.has_exit_node)
    problems += cert_dir_problems(settings)

    excused: list[str] = []
    local = _listen(
        "TS_LOCAL_ADDR_PORT", settings.local_listener, problems if settings.needs_local_listener else excused
    )
    health = _listen("TS_HEALTHCHECK_ADDR_PORT", settings.health_listener, problems)
    for problem in excused:
        log.warning(problem)

    problems += kernel_problems
    if problems:
        raise Fatal(*problems)
    preflight_result = late.PreflightResult(capability, config_file, firewall, small_mtu=find_small_mtu(os.environ))
    return _Checked(preflight_result, config, local, health)


def _listen(setting: str, endpoint: Endpoint | None, problems: list[str]) -> socket.socket | None:
    if endpoint:
        with collect(problems, f"{setting}={endpoint} cannot be used: "):
            return sockets.listen_tcp(endpoint)
    return None


def _prepare_kernel(settings: Settings) -> None:
    tun.ensure_tun()
    for ip_version in target_needs(settings):
        sysctls.enable_forwarding(ip_version)
    for ip_version in set(map(family, settings.login.routes)):
        with suppress(Refused):  # The node has other uses, so this is only a trouble, once it runs.
            sysctls.enable_forwarding(ip_version)


def cert_dir_problems(settings: Settings) -> Iterator[str]:
    if settings.cert_dir and not files.can_write_in(settings.cert_dir):
        yield (
            f"CONTAINERBOOT_CERT_DIR={settings.cert_dir} cannot hold files: user {os.geteuid()} cannot write there."
            " Mount a volume that this user owns."
        )
    owner = settings.cert_owner if settings.cert_dir else None
    is_ours = not owner or (owner[0] == os.geteuid() and owner[1] in (os.getegid(), *os.getgroups()))
    if not (is_ours or own_process.has_capability(own_process.CHOWN)):
        yield "CONTAINERBOOT_CERT_OWNER needs the CHOWN capability, which this process lacks. Run as root and add it."


def missing_programs() -> Iterator[str]:
    if missing := [name for name in ("tailscaled", "tailscale") if not host.find_program(name)]:
        yield f"{' and '.join(missing)} cannot be found on PATH. Install Tailscale, or use our image."


def socket_problems(settings: Settings) -> Iterator[str]:
    user = f"user {os.geteuid()} cannot write"
    directory = os.path.dirname(settings.socket) or "."
    if not files.can_write_in(directory):
        # A ProxyClass cannot mount a volume, but every container has this one.
        other = "set TS_SOCKET=/dev/shm/ts.sock" if files.can_write_in("/dev/shm") else "change it"
        fix = other[0].upper() + other[1:] if settings.is_operators else f"Mount a tmpfs there, or {other}"
        yield f"TS_SOCKET={settings.socket} cannot be made: {user} in {directory}. {fix}."


def state_problems(settings: Settings) -> Iterator[str]:
    """Name a state directory that cannot be written to. A node with a saved login runs all the same."""
    setting, directory = _state_directory(settings)
    if directory and not files.can_write_in(directory):
        fix = "Mount a volume that this user owns."
        yield f"{setting} cannot hold state: user {os.geteuid()} cannot write there. {fix}"


def state_owner_problems(settings: Settings) -> Iterator[str]:
    """Name a state directory that tailscaled would fail on: if it is named `tailscale`, it must take mode 700."""
    setting, directory = _state_directory(settings)
    if os.path.basename(directory) != "tailscale" or not os.access(directory, os.W_OK):
        return
    if (mode := stat.S_IMODE(os.stat(directory).st_mode)) & 0o777 != 0o700:
        try:
            os.chmod(directory, mode)  # It changes nothing. Only the file system knows whether it would be allowed.
        except OSError:
            yield (
                f"{setting} cannot hold state: tailscaled must change that directory's mode, which user {os.geteuid()}"
                f" may not. Give the directory to this user, or use a subdirectory such as {directory}/state and move"
                " any saved state there."
            )


def _state_directory(settings: Settings) -> tuple[str, str]:
    """Return the setting as a message names it, and the state file's directory, which is empty with no such file."""
    directory = os.path.dirname(os.path.abspath(settings.state_file)) if settings.state_file else ""
    if settings.state_dir and directory == os.path.abspath(settings.state_dir):
        return f"TS_STATE_DIR={settings.state_dir}", directory
    return f"{directory}, which TS_TAILSCALED_EXTRA_ARGS names,", directory


def _check_kernel(settings: Settings, problems: list[str]) -> "Firewall | None":
    with collect(problems):
        tun.check_tun()
    with collect(problems):
        _check_tunnel_is_free(settings.tunnel)
    for needed, reason in target_needs(settings).items():
        with collect(problems, f"IPv{needed} forwarding is needed for {reason}, but "):
            sysctls.check_forwarding(needed)
    if settings.dest_ip and family(settings.dest_ip) == 6:
        log.warning("TS_DEST_IP is IPv6, so clients reach it through this node's IPv6 address only.")
    with collect(problems):
        own_process.check_net_admin()
        try:
            firewall = _choose_once_unlocked(settings)
        except Refused as error:
            if settings.needs_firewall:
                raise
            log.warning(str(error))  # A plain node runs without one, as it does under Tailscale's entrypoint.
        else:
            if firewall:
                log.info(f"Firewall backend: {firewall.backend.name}, since {firewall.why}")
            return firewall
    return None


def _check_tunnel_is_free(tunnel: str) -> None:
    """A tailscaled removes every other's firewall rules before it finds that its tunnel is taken."""
    deadline = time.monotonic() + TUNNEL_SECONDS
    while sockets.is_running(tunnel):
        if time.monotonic() > deadline:
            raise Refused(
                f"TS_USERSPACE=false needs the link {tunnel}, but another tailscaled on this network has it, such as"
                " the host's own. Give the container a network of its own, or set TS_USERSPACE=true."
            )
        time.sleep(0.05)


def _choose_once_unlocked(settings: Settings) -> "Firewall | None":
    """Choose the firewall backend, waiting for the xtables lock. Return None if a stop signal ends the wait."""
    patience_seconds = settings.boot_seconds or DEFAULT_BOOT_SECONDS
    started = time.monotonic()
    is_first = True
    while is_first or not init.stop_is_pending():
        if firewall := late.choose_firewall(settings):  # Each try waits a second for the lock.
            return firewall
        if time.monotonic() - started > patience_seconds:
            raise Refused(
                f"Another program has held the xtables lock for {patience_seconds:g} s. Stop it, or raise"
                " TS_BOOT_TIMEOUT."
            )
        if is_first:
            log.info("Waiting for another program to release the xtables lock")
        is_first = False
    return None
