"""Steps that only some modes take. Each imports what it needs when it is called, since imports are most of our cost.

An import stays late if that saves 5 ms before tailscaled's launch, or 0.5 MiB at rest. Preflight loads this file, so
nothing at its top may import asyncio (72 ms) or msgspec (12 ms).
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from containerboot.base import log, sockets, sysctls
from containerboot.base.errors import Transient
from containerboot.features.kill_switch import SHUT_IN, is_shut_in
from containerboot.settings.model import Settings

if TYPE_CHECKING:
    from containerboot.base.mounted import MountedFile
    from containerboot.base.troubles import Troubles
    from containerboot.features.kill_switch.install import Installed
    from containerboot.features.own_routes.plan import Rule
    from containerboot.features.small_mtu.detect import SmallMtu
    from containerboot.forward.netfilter import Firewall
    from containerboot.forward.ruleset import Ruleset
    from containerboot.run.report import Figures, Report
    from containerboot.tailscale.config_model import DaemonConfig


class PreflightResult(NamedTuple):
    """What preflight has found or set up for the features."""

    capability: int  # tailscaled's capability version, or 0 in a mode that has no use for it.
    config_file: MountedFile[DaemonConfig] | None
    firewall: Firewall | None
    kill_switch: Installed | None = None
    small_mtu: SmallMtu | None = None
    routing_rules: frozenset[Rule] = frozenset()


def check_inline_serve(settings: Settings) -> None:
    from containerboot.serve.load import inline_serve  # 12 ms before the launch.

    inline_serve(settings)


def load_config_file(directory: str, capability: int) -> MountedFile[DaemonConfig]:
    from containerboot.tailscale import config_file, generations  # 17 ms before the launch.

    return config_file.load_config_file(directory, generations.Generation(capability))


def choose_firewall(settings: Settings) -> Firewall | None:
    """Return the firewall backend to use, or None while another program holds the xtables lock."""
    from containerboot.forward import netfilter  # 14 ms before the launch.

    try:
        return netfilter.choose_firewall(settings)
    except netfilter.Locked:
        return None


def install_kill_switch(settings: Settings, preflight: PreflightResult) -> tuple[Settings, PreflightResult]:
    """Install the kill switch if it is on. The settings that are returned say whether it could be."""
    if not settings.kill_switch:
        return settings, preflight
    from containerboot.features.kill_switch.install import Wishes, install  # With psutil: 9 ms and 0.9 MiB.

    config = preflight.config_file.loaded.value if preflight.config_file else None
    if config:
        wishes = Wishes(config.allows_lan, config.accepts_dns, "accept-routes" in config.flags)
    else:
        names = ("exit-node-allow-lan-access", "accept-dns", "accept-routes")
        wishes = Wishes(*(settings.login.flags.get(name) == "true" for name in names))
    settings, installed = install(settings, preflight.firewall.backend.name if preflight.firewall else "", wishes)
    return settings, preflight._replace(kill_switch=installed)


def protect_own_routes(settings: Settings, preflight: PreflightResult) -> PreflightResult:
    """Write the routing rules before tailscaled has any route, since it calls the API server as soon as it has."""
    config = preflight.config_file.loaded.value if preflight.config_file else None
    flags = settings.login.flags
    accepts_routes = "accept-routes" in config.flags if config else flags.get("accept-routes") == "true"
    has_exit_node = config.has_exit_node if config else flags.get("exit-node")
    if settings.userspace or has_exit_node or not accepts_routes:
        return preflight
    if sysctls.is_hosts_network() or sockets.other_tunnels(settings.tunnel):
        return preflight
    from containerboot.features.own_routes import apply  # With psutil.

    rules = frozenset(apply.wanted_rules(settings, config.routes if config else settings.login.routes))
    with suppress(Transient):  # The feature tries again, and says why it fails.
        apply.write_rules(rules)
        return preflight._replace(routing_rules=rules)
    return preflight


async def remove_leftovers(settings: Settings, troubles: Troubles) -> None:
    """Remove the kill switch and the resolver's rules of an earlier run, if this run has none."""
    import asyncio

    from containerboot.base.converge import retry
    from containerboot.base.troubles import Source, Topic
    from containerboot.features.kill_switch.undo import may_have_leftovers, remove_kill_switch

    if settings.kill_switch:
        return
    if is_shut_in(settings):
        troubles.set(Source(Topic.KILL_SWITCH, "leftover"), SHUT_IN)
    elif may_have_leftovers(settings):
        attempt = partial(asyncio.to_thread, remove_kill_switch, settings.tunnel, with_names=True)
        if await retry(troubles, "remove the kill switch of an earlier run", attempt, 30, Source(Topic.KILL_SWITCH)):
            log.info("Removed the kill switch of an earlier run, since this one has none")


def reset_connections(rules: Ruleset, *, is_router: bool, deadline: float) -> None:
    from containerboot.forward import resets  # Only a proxy that stops needs it.

    resets.reset_connections(rules, is_router=is_router, deadline=deadline)


def own_metrics(report: Report, figures: Figures) -> bytes:
    from containerboot.run import metrics  # With psutil. Most containers are never scraped.

    return metrics.own_metrics(report, figures)
