"""Choosing the features that a mode has, and handing each one's facts to their readers.

A feature that few modes have is imported only when it is made. run/late.py has the rule for that.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Set
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from containerboot.base import sysctls
from containerboot.base.facts import Fact
from containerboot.base.mounted import Loaded
from containerboot.features import Feature
from containerboot.features.advertising.feature import Advertising
from containerboot.features.backends import Backends
from containerboot.features.capacity.feature import Capacity
from containerboot.features.certificates.facts import CertificateFacts
from containerboot.features.certificates.stored import StoredCertificates
from containerboot.features.closed_ports import ClosedPorts
from containerboot.features.context import Context, DaemonRun
from containerboot.features.exit_node import BareExitNode
from containerboot.features.forwarding import Forwarding, ForwardSources
from containerboot.features.relay import Relay
from containerboot.features.serve_record import ServeRecord
from containerboot.features.serve_rules.feature import ServeRules
from containerboot.features.serving import ServeWriter, Serving
from containerboot.features.sites import Sites
from containerboot.features.state import StateStore
from containerboot.features.stored_login import StoredLogin
from containerboot.features.uplink import Uplink
from containerboot.features.visits.feature import Visits
from containerboot.run.late import PreflightResult
from containerboot.tailscale.resolv_conf import accepts_dns

if TYPE_CHECKING:
    from containerboot.base.http_client import Response
    from containerboot.base.mounted import MountedFile, T
    from containerboot.base.troubles import Source, Troubles
    from containerboot.base.watch import MakeWatcher, Watcher
    from containerboot.features.byte_counts import ByteCounts
    from containerboot.features.config_file.feature import ConfigFile
    from containerboot.features.proxy_group import ProxyGroup
    from containerboot.features.small_mtu.detect import SmallMtu
    from containerboot.features.state_secret import SecretStore
    from containerboot.forward.ruleset import Commit
    from containerboot.forward.tables import Tables
    from containerboot.serve.model import ServeConfig
    from containerboot.serve.probe import Prober
    from containerboot.tailscale.config_model import DaemonConfig

F = TypeVar("F", bound=Feature)


class Features(NamedTuple):
    """This container's features, and by name those parts that `run/` reads or calls itself."""

    all: tuple[Feature, ...]
    state: StateStore
    advertising: Advertising
    config_file: ConfigFile | None
    serve_file: Fact[Loaded[ServeConfig]]
    sites: Sites
    backends: Backends
    visits: Visits
    certificates: CertificateFacts
    tables: Tables | None
    byte_counts: ByteCounts | None
    commit: Fact[Commit | None]
    egress_hook: Callable[[], Awaitable[Response]] | None
    small_mtu: SmallMtu | None
    capacity: Capacity


def make_features(context: Context, preflight: PreflightResult, current: Fact[DaemonRun]) -> Features:
    settings = context.settings
    maker = _Maker(context, preflight)
    add = maker.add
    add(Relay(context.api, context.troubles))
    add(ClosedPorts(context))
    add(BareExitNode(context))
    capacity = add(Capacity(context))
    add(Uplink(settings, context.troubles))

    config: Fact[Loaded[DaemonConfig]] = Fact(preflight.config_file.loaded if preflight.config_file else Loaded())
    secret_store = maker.secret_store(config)
    state = secret_store or StateStore(context)
    watch = maker.watch(secret_store)

    group = maker.proxy_group(watch)
    tables = maker.tables()
    forwarding = add(Forwarding(context, maker.forward_sources(group), tables))
    byte_counts = maker.byte_counts(tables)
    maker.kernel_mode(forwarding.commit, tables, state)
    maker.kill_switch_and_resolver(tables, accepts_dns(settings, config.value.value))

    left_to_siblings = maker.failover(secret_store)
    config_file = maker.config_file(config, left_to_siblings, state, watch)
    advertising = add(Advertising(context, config_file, left_to_siblings))
    record = ServeRecord(state)
    rules = add(ServeRules(context, record, advertising))
    serve_file = maker.serving(rules, record, watch)
    sites = add(Sites(context))
    backends = add(Backends(settings, sites, current, partial(_make_prober, as_daemon=not settings.userspace)))
    visits = add(Visits(context, sites, current))
    certificates = maker.certificates(rules.certificate_labels, sites, secret_store)

    if not settings.state_is_in_memory:
        add(StoredLogin(context, state, advertising))
    add(state)
    return Features(
        all=tuple(maker.made),
        state=state,
        advertising=advertising,
        config_file=config_file,
        serve_file=serve_file,
        sites=sites,
        backends=backends,
        visits=visits,
        certificates=certificates,
        tables=tables,
        byte_counts=byte_counts,
        commit=forwarding.commit,
        egress_hook=group.preshutdown if group and settings.egress_dir else None,
        small_mtu=preflight.small_mtu,
        capacity=capacity,
    )


class _Maker:
    """Each method makes a feature if the settings ask for it, and returns what others need of that feature."""

    def __init__(self, context: Context, preflight: PreflightResult) -> None:
        self.made: list[Feature] = []
        self._context = context
        self._settings = context.settings
        self._preflight = preflight

    def add(self, feature: F) -> F:
        self.made.append(feature)
        return feature

    def secret_store(self, config: Fact[Loaded[DaemonConfig]]) -> SecretStore | None:
        if not self._settings.state_secret:
            return None
        from containerboot.features.state_secret import SecretStore  # With hashlib, which loads OpenSSL.

        return SecretStore(self._context, config, self._preflight.capability)

    def watch(self, secret_store: SecretStore | None) -> MakeWatcher:
        if not (self._settings.watches and secret_store):
            return _volume_watcher
        from containerboot.features.watch.feature import Watch  # With asyncinotify.

        return self.add(Watch(self._settings, secret_store, self._context.troubles)).watcher

    def proxy_group(self, watch: MakeWatcher) -> ProxyGroup | None:
        if not (self._settings.ingress_path or self._settings.egress_dir):
            return None
        from containerboot.features.proxy_group import ProxyGroup  # With asyncinotify.

        return self.add(ProxyGroup(self._settings, self._context.troubles, watch))

    def tables(self) -> Tables | None:
        if self._settings.userspace or not self._preflight.firewall:
            return None
        from containerboot.forward.tables import Tables  # With all of forward/.

        return Tables(self._preflight.firewall, counts_connections=self._settings.metrics)

    def forward_sources(self, group: ProxyGroup | None) -> ForwardSources:
        settings = self._settings
        sources = ForwardSources(Fact(Loaded()), Fact(Loaded()), Fact(None), Fact(None))
        if group:
            sources = sources._replace(ingress=group.ingress, egress=group.egress)
        if settings.dest_dns_name:
            from containerboot.features.external_name import ExternalName  # With the resolver's threads.

            external_name = self.add(ExternalName(settings.dest_dns_name, self._context.troubles))
            sources = sources._replace(backends=external_name.backends)
        if settings.serve_rules or settings.udp_rules:
            from containerboot.features.serve_rules.targets import ServeTargets  # With the resolver's threads.

            sources = sources._replace(udp_targets=self.add(ServeTargets(settings)).udp_addresses)
        return sources

    def byte_counts(self, tables: Tables | None) -> ByteCounts | None:
        if not (tables and self._settings.metrics and self._settings.has_rules):
            return None
        from containerboot.features.byte_counts import ByteCounts  # With all of forward/.

        return self.add(ByteCounts(self._context, tables))

    def kernel_mode(self, commit: Fact[Commit | None], tables: Tables | None, state: StateStore) -> None:
        context = self._context
        small_mtu = self._preflight.small_mtu
        if self._settings.userspace:
            return
        from containerboot.features.kernel_mode import KernelMode  # With all of forward/.
        from containerboot.features.obstacles import Obstacles
        from containerboot.features.own_routes.feature import OwnRoutes
        from containerboot.features.small_mtu.plan import segment_limit

        unused_groups = [] if small_mtu else [segment_limit(self._settings.tunnel, 0)]
        self.add(KernelMode(context, commit, tables, state, unused_groups))
        if tables:
            self.add(Obstacles(context, tables))
        if tables and self._settings.sends_to_peers:
            from containerboot.features.egress_targets import EgressTargets  # With ipaddress.

            self.add(EgressTargets(context))
        if small_mtu and tables:
            from containerboot.features.small_mtu.feature import SmallMtuCure  # With ctypes.

            self.add(SmallMtuCure(context, tables, small_mtu.packet_bytes))
        self.add(OwnRoutes(context, self._preflight.routing_rules))

    def kill_switch_and_resolver(self, tables: Tables | None, accepts_dns: bool) -> None:
        installed = self._preflight.kill_switch
        switch = None
        if installed:
            from containerboot.features.kill_switch.feature import KillSwitch  # With psutil.

            switch = self.add(KillSwitch(self._context, installed.writer, installed.circumstances))
        if not (tables and (switch or accepts_dns)) or sysctls.is_hosts_network():
            return
        from containerboot.features.names.feature import BehindSwitch, Names  # With all of features/names/.

        behind = None
        if switch and installed and (listeners := installed.listeners):
            facts = switch.is_closed, switch.repairs, switch.own_subnets
            behind = BehindSwitch(*facts, listeners, installed.writer.free_group, installed.view)
        self.add(Names(self._context, tables, behind))

    def failover(self, secret_store: SecretStore | None) -> Fact[frozenset[str]]:
        if not (self._settings.fails_over and secret_store):
            return Fact(frozenset())
        from containerboot.features.failover.feature import Failover  # With forward/flows and the probes.

        return self.add(Failover(self._context, secret_store)).left_to_siblings

    def config_file(
        self,
        config: Fact[Loaded[DaemonConfig]],
        left_to_siblings: Fact[frozenset[str]],
        state: StateStore,
        watch: MakeWatcher,
    ) -> ConfigFile | None:
        if not self._preflight.config_file:
            return None
        from containerboot.features.config_file.feature import ConfigFile  # With asyncinotify.

        return self.add(ConfigFile(self._context, self._preflight.config_file, config, left_to_siblings, state, watch))

    def serving(self, rules: ServeRules, record: ServeRecord, watch: MakeWatcher) -> Fact[Loaded[ServeConfig]]:
        settings = self._settings
        # The operator never takes a Pod's serve file away, and its sites must not wait for a record in the Secret.
        has_record = not (settings.serve_config and (settings.operator_app or settings.ingress_path))
        writers: list[ServeWriter] = [rules.write] if has_record else []
        loaded: Fact[Loaded[ServeConfig]] = Fact(Loaded())
        if settings.serve_config:
            from containerboot.features.serve_file import ServeFile  # 1 MiB, and asyncinotify: 19 ms and 1.9 MiB.

            serve_file = self.add(ServeFile(self._context, watch, record if has_record else None))
            writers.append(serve_file.write)
            loaded = serve_file.loaded
        self.add(Serving(self._context, writers))
        return loaded

    def certificates(self, labels: Set[str], sites: Sites, secret_store: SecretStore | None) -> CertificateFacts:
        context = self._context
        settings = self._settings
        facts = CertificateFacts()
        if not settings.cert_share:
            self.add(StoredCertificates(context, facts, sites, secret_store.secret if secret_store else None))
        if settings.cert_dir:
            from containerboot.features.certificates.directory import CertDir  # With shutil.

            self.add(CertDir(context, facts))
        if settings.serves or settings.cert_dir:
            from containerboot.features.certificates.check import CertificateCheck  # Most sidecars serve nothing.
            from containerboot.features.certificates.ordering import CertificateOrdering

            if settings.serves:
                self.add(CertificateCheck(context, facts))
            self.add(CertificateOrdering(context, facts, labels))
        if settings.cert_share == "ro" and settings.serve_config and secret_store:
            from containerboot.features.certificates.refresh import CertRefresh

            self.add(CertRefresh(context, facts, secret_store))
        if settings.cert_share and settings.watches and settings.is_replica and secret_store:
            from containerboot.features.certificates.secrets import CertificateSecrets

            self.add(CertificateSecrets(facts, secret_store.secret))
        return facts


def _volume_watcher(file: MountedFile[T], fact: Fact[Loaded[T]], troubles: Troubles, source: Source) -> Watcher[T]:
    from containerboot.base.watch import Watcher  # With asyncinotify. Only a feature that follows a file asks.

    return Watcher(file, fact, troubles, source)


def _make_prober(backends: Callable[[], Set[str]], results: Fact[Mapping[str, str]], *, as_daemon: bool) -> Prober:
    from containerboot.serve.probe import Prober  # With urllib.parse. Only a node that serves something needs it.

    return Prober(backends, results, as_daemon=as_daemon)
