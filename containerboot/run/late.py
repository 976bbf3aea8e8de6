"""Choosing the features that a mode has. Each is imported only if it is needed, since imports are most of our cost.

An import stays late if that saves 5 ms before tailscaled's launch, or 0.5 MiB at rest. Preflight loads this file, so
nothing at its top may import asyncio (72 ms) or msgspec (12 ms).
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Set
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from containerboot.base import host, sockets
from containerboot.base.errors import Transient
from containerboot.settings.model import Settings

if TYPE_CHECKING:
    from containerboot.base.facts import Fact
    from containerboot.base.http_client import Response
    from containerboot.base.mounted import Loaded, MountedFile, T
    from containerboot.base.troubles import Source, Troubles
    from containerboot.base.watch import MakeWatcher, Watcher
    from containerboot.features import Feature
    from containerboot.features.advertising.feature import Advertising
    from containerboot.features.config_file.feature import ConfigFile
    from containerboot.features.context import Context, Shared
    from containerboot.features.kill_switch.apply import KillSwitchWriter
    from containerboot.features.own_routes.feature import OwnRoutes
    from containerboot.features.own_routes.plan import Rule
    from containerboot.features.state import StateStore
    from containerboot.forward.netfilter import Firewall
    from containerboot.forward.ruleset import Ruleset
    from containerboot.forward.tables import Tables
    from containerboot.run.report import Figures, Report
    from containerboot.serve.probe import Prober
    from containerboot.tailscale.config_model import DaemonConfig
    from containerboot.tailscale.mtu import SmallMtu


class Groundwork(NamedTuple):
    """What preflight has found or set up for the features."""

    capability: int  # tailscaled's capability version, or 0 in a mode that has no use for it.
    config_file: MountedFile[DaemonConfig] | None
    firewall: Firewall | None
    kill_switch: KillSwitchWriter | None = None
    small_mtu: SmallMtu | None = None
    routing_rules: frozenset[Rule] = frozenset()


class Features(NamedTuple):
    """This container's features, in the order of their reports, and by name those parts that `run/` calls itself."""

    all: tuple[Feature, ...]
    state: StateStore
    advertising: Advertising
    config_file: ConfigFile | None
    tables: Tables | None
    egress_hook: Callable[[], Awaitable[Response]] | None
    small_mtu: SmallMtu | None
    own_routes: OwnRoutes | None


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


def install_kill_switch(settings: Settings, groundwork: Groundwork) -> Groundwork:
    """Install the kill switch if it is on."""
    if not (settings.kill_switch and groundwork.firewall):
        return groundwork
    from containerboot.features.kill_switch.apply import KillSwitchWriter  # With psutil: 9 ms and 0.9 MiB.

    writer = KillSwitchWriter(settings, groundwork.firewall.backend.name)
    writer.install()
    return groundwork._replace(kill_switch=writer)


def protect_own_routes(settings: Settings, groundwork: Groundwork) -> Groundwork:
    """Write the routing rules before tailscaled has any route, since it calls the API server as soon as it has."""
    config, flags = groundwork.config_file.loaded.value if groundwork.config_file else None, settings.login.flags
    accepts_routes = "accept-routes" in config.flags if config else flags.get("accept-routes") == "true"
    has_exit_node = config.has_exit_node if config else flags.get("exit-node")
    if settings.userspace or has_exit_node or not accepts_routes:
        return groundwork
    if host.is_hosts_network() or sockets.other_tunnels(settings.tunnel):
        return groundwork
    from containerboot.features.own_routes import apply  # With psutil.

    rules = frozenset(apply.wanted_rules(settings, config.routes if config else settings.login.routes))
    with suppress(Transient):  # The feature tries again, and says why it fails.
        apply.write_rules(rules)
        return groundwork._replace(routing_rules=rules)
    return groundwork


def make_features(context: Context, shared: Shared, groundwork: Groundwork) -> Features:
    # Every mode has these. They need asyncio, so they wait until tailscaled is launched.
    from containerboot.features.advertising.feature import Advertising
    from containerboot.features.closed_ports import ClosedPorts
    from containerboot.features.forwarding import Forwarding
    from containerboot.features.relay import Relay
    from containerboot.features.serve_record import ServeRecord
    from containerboot.features.serve_words.feature import ServeWords
    from containerboot.features.serving import ServeWriter, Serving
    from containerboot.features.state import StateStore
    from containerboot.features.stored_login import StoredLogin
    from containerboot.features.uplink import Uplink

    settings, state = context.settings, StateStore(context)
    config_file = tables = egress_hook = secret_store = own_routes = None
    if settings.state_secret:
        from containerboot.features.state_secret import SecretStore  # With hashlib, which loads OpenSSL.

        state = secret_store = SecretStore(context, shared.config, groundwork.capability)
    features: list[Feature] = [
        Relay(context.api, context.troubles),
        ClosedPorts(context),
        Uplink(settings, context.troubles),
    ]
    watch: MakeWatcher = _volume_watcher
    if settings.watches and secret_store:
        from containerboot.features.watch.feature import Watch  # With asyncinotify.

        features.append(watches := Watch(settings, secret_store, context.troubles))
        watch = watches.watcher
    if not settings.userspace:
        from containerboot.features.kernel_mode import KernelMode  # With all of forward/.
        from containerboot.features.obstacles import Obstacles
        from containerboot.features.own_routes.feature import OwnRoutes
        from containerboot.forward.tables import Tables

        tables = Tables(groundwork.firewall, counts_connections=settings.metrics) if groundwork.firewall else None
        small_mtu = groundwork.small_mtu
        features.append(KernelMode(context, shared.commit, shared.backends, tables, state, limits_tcp=bool(small_mtu)))
        features += [Obstacles(context, tables)] if tables else []
        features.append(own_routes := OwnRoutes(context, groundwork.routing_rules))
        if small_mtu and tables:
            from containerboot.features.small_mtu import SmallMtuCure  # With ctypes.

            features.append(SmallMtuCure(context, tables, small_mtu.packet_bytes))
    features.append(Forwarding(context, shared, tables))
    if groundwork.kill_switch:
        from containerboot.features.kill_switch.feature import KillSwitch  # With psutil.

        features.append(KillSwitch(context, groundwork.kill_switch))
    if settings.cert_dir:
        from containerboot.features.cert_dir import CertDir  # With shutil.

        features.append(CertDir(context, shared.schedules, shared.exported))

    if groundwork.config_file:
        from containerboot.features.config_file.feature import ConfigFile  # With asyncinotify.

        config_file = ConfigFile(context, groundwork.config_file, shared.config, shared.withdrawn, state, watch)
        features.append(config_file)
    advertising = Advertising(context, config_file, shared.withdrawn)
    features.append(advertising)
    if not settings.state_is_in_memory:
        features.append(StoredLogin(context, state, advertising))
    record = ServeRecord(state)
    words = ServeWords(context, shared.targets, record, advertising)
    # The operator never takes a Pod's serve file away, and its sites must not wait for a record in the Secret.
    has_record = not (settings.serve_config and (settings.operator_app or settings.ingress_path))
    writers: list[ServeWriter] = [words.write] if has_record else []
    if settings.serve_config:
        from containerboot.features.serve_file import ServeFile  # 1 MiB, and asyncinotify: 19 ms and 1.9 MiB.

        features.append(serve_file := ServeFile(context, shared.serve, watch, record if has_record else None))
        writers.append(serve_file.write)
    features += [Serving(context, writers), words]
    if settings.serves or settings.cert_dir:
        from containerboot.features.certificates import Certificates  # With the probes: 14 ms and 1.2 MiB.

        features.append(Certificates(context, shared, words.certificate_labels))
    if settings.cert_share == "ro" and settings.serve_config and secret_store:
        from containerboot.features.cert_refresh import CertRefresh

        features.append(CertRefresh(context, secret_store))
    if settings.ingress_path or settings.egress_dir:
        from containerboot.features.proxy_group import ProxyGroup  # With asyncinotify.

        features.append(group := ProxyGroup(settings, shared.ingress, shared.egress, context.troubles, watch))
        egress_hook = group.preshutdown if settings.egress_dir else None
    if settings.fails_over and secret_store:
        from containerboot.features.failover.feature import Failover  # With forward/flows and the probes.

        features.append(Failover(context, secret_store, shared.withdrawn))
    return Features(
        (*features, state), state, advertising, config_file, tables, egress_hook, groundwork.small_mtu, own_routes
    )


def _volume_watcher(file: MountedFile[T], fact: Fact[Loaded[T]], troubles: Troubles, source: Source) -> Watcher[T]:
    from containerboot.base.watch import Watcher  # With asyncinotify. Only a feature that follows a file asks.

    return Watcher(file, fact, troubles, source)


async def remove_leftovers(settings: Settings, troubles: Troubles) -> None:
    """Remove the kill switch of an earlier run, if this run has none."""
    from containerboot.base.troubles import Source, Topic
    from containerboot.features.kill_switch import SHUT_IN, is_shut_in, may_have_old_kill_switch

    if settings.kill_switch:
        return
    if is_shut_in(settings):
        troubles.set(Source(Topic.KILL_SWITCH, "leftover"), SHUT_IN)
    elif may_have_old_kill_switch(settings):
        from containerboot.features.kill_switch.undo import remove_kill_switch  # With forward/netfilter.

        await remove_kill_switch(settings.tunnel, troubles)


async def reset_connections(tables: Tables, rules: Ruleset) -> None:
    from containerboot.forward import resets  # With all of forward/. Only a replica that stops needs it.

    await resets.reset_connections(tables, rules)


def make_prober(backends: Callable[[], Set[str]], results: Fact[Mapping[str, str]], *, as_daemon: bool) -> Prober:
    from containerboot.serve.probe import Prober  # With urllib.parse. Only a node that serves something needs it.

    return Prober(backends, results, as_daemon=as_daemon)


def own_metrics(report: Report, figures: Figures) -> bytes:
    from containerboot.run import metrics  # With psutil. Most containers are never scraped.

    return metrics.own_metrics(report, figures)
