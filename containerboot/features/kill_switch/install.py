"""Putting the kill switch and its resolver in force before tailscaled's launch, or finding that they cannot be."""

from typing import NamedTuple

from containerboot.base import log, sockets, sysctls
from containerboot.base.addresses import host_prefix
from containerboot.base.errors import Refused, Transient
from containerboot.features.kill_switch.apply import Circumstances, KillSwitchWriter
from containerboot.features.kill_switch.group import free_group, join_group
from containerboot.features.kill_switch.plan import GROUP
from containerboot.features.names.listeners import Listeners
from containerboot.features.names.network import read_network
from containerboot.features.names.plan import View, plan_redirects
from containerboot.features.names.rules import names_rules
from containerboot.settings.kill_switch import ON_THE_HOST, SETTING
from containerboot.settings.model import Settings


class Installed(NamedTuple):
    writer: KillSwitchWriter
    circumstances: Circumstances
    listeners: Listeners | None  # The resolver's. Queries wait there until the supervisor has loaded.
    view: View


class Wishes(NamedTuple):
    """The prefs that the flags or the config file will set."""

    allows_lan: bool
    accepts_dns: bool
    accepts_routes: bool


def install(settings: Settings, backend_name: str, wishes: Wishes) -> tuple[Settings, Installed | None]:
    """Return the settings as they are in force. Only a kill switch that was asked for may refuse the start."""
    assert settings.kill_switch
    is_asked_for = settings.kill_switch.is_asked_for
    if sysctls.is_hosts_network():
        if not is_asked_for:
            log.info(
                "The kill switch stays off in the host's own network, so traffic goes directly while the tunnel is down"
            )
            return settings._replace(kill_switch=None), None
        log.warning(ON_THE_HOST)
        log.flush(1)  # The rules may cut off whoever reads the log.
    try:
        installed = _install(settings, backend_name, wishes, is_asked_for=is_asked_for)
        group = installed.writer.free_group
        return settings._replace(login_group=None if group == GROUP else group), installed
    except Transient as error:
        other = "nftables" if backend_name == "iptables" else "iptables"
        why = f"it cannot be put in force with {backend_name}: {error}."
        fix = f"Set TS_DEBUG_FIREWALL_MODE={other}, or load the missing kernel module on the host."
        if is_asked_for:
            raise Refused(f"{SETTING} {why.removeprefix('it ')} {fix}") from None
        reason = f"{why} {fix}"
    except Refused as error:
        reason = str(error)
    log.warning(f"The container will end whenever its tunnel does. The kill switch is off, since {reason}")
    return settings._replace(kill_switch=None, ends_with_tunnel=True), None


def _install(settings: Settings, backend_name: str, wishes: Wishes, *, is_asked_for: bool) -> Installed:
    if not backend_name:
        raise Refused("no firewall works here.")
    if not is_asked_for and (tunnels := sockets.other_tunnels(settings.tunnel)):
        raise Refused(f"it would cut off {tunnels[0]}, the tunnel of another node in this network.")
    group = free_group(settings) if join_group() else None
    if not group and (settings.login.needs_web_request or settings.has_state_in_aws):
        why = "without the SETGID capability it would stop the requests that this node's login needs. Add that."
        if not is_asked_for:
            raise Refused(why)
        log.warning(f"The kill switch is on, but {why}")
    listeners = None if sysctls.is_hosts_network() else Listeners(with_own=bool(group))
    network = read_network()
    others = tuple(each for each in settings.bypass.hosts if each not in map(host_prefix, network.servers))
    writer = KillSwitchWriter(settings, backend_name, group, others if listeners else None)
    view = View(is_closed=True, accepts_dns=wishes.accepts_dns, accepts_routes=wishes.accepts_routes)
    try:
        if listeners:  # First, since the kill switch drops the queries that the resolver does not get.
            writer.keeper.write(names_rules(plan_redirects(settings, network, view, listeners.where)))
        return Installed(writer, writer.install(allows_lan=is_asked_for or wishes.allows_lan), listeners, view)
    except Transient:
        if listeners:
            listeners.close()
        raise
