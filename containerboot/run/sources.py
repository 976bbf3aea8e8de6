"""The parts and the inputs that a mode has, which last as long as the container. Those it lacks are never imported."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from containerboot.base import log
from containerboot.base.converge import converge
from containerboot.base.facts import Fact
from containerboot.base.http_client import Response
from containerboot.base.mounted import Condition, Loaded, MountedFile, T
from containerboot.base.tasks import Job
from containerboot.base.troubles import Kind, Notices, Source, Topic, Troubles
from containerboot.features.kill_switch import may_have_old_kill_switch
from containerboot.run import health
from containerboot.run.preflight import Prepared
from containerboot.run.stores import Lasting, Parts
from containerboot.run.wiring import UNHURRIED_SECONDS
from containerboot.settings.model import Settings

if TYPE_CHECKING:
    from containerboot.base.watch import Watcher

RESTORED_SECONDS = 600  # How long the notice on a resolv.conf that we restored lasts.


def make_parts(prepared: Prepared) -> Parts:
    settings, secret, tables = prepared.settings, None, None
    if settings.state_secret:
        from containerboot.kube.api import ApiServer
        from containerboot.kube.secret import StateSecret

        secret = StateSecret(ApiServer(settings), settings.state_secret)
    if prepared.firewall:
        from containerboot.forward.tables import Tables

        tables = Tables(prepared.firewall, counts_connections=settings.metrics)
    return Parts(prepared, secret, tables)


class Sources:
    def __init__(self, parts: Parts, lasting: Lasting) -> None:
        settings = parts.settings
        self.jobs: list[Job] = []
        self.egress_hook: Callable[[], Awaitable[Response]] | None = None
        self._troubles = lasting.troubles
        if parts.prepared.config_file:
            self._follow(parts.prepared.config_file, lasting.config, Topic.CONFIG)
        if settings.serve_config:
            from containerboot.serve.load import inline_serve, serve_file

            if settings.serve_config_is_inline:
                lasting.serve.set(inline_serve(settings))
            else:
                self._follow(serve_file(settings), lasting.serve, Topic.SERVE)
                self.jobs.append(_explain_blank(settings.serve_config, lasting.serve))
        if settings.ingress_path:
            from containerboot.forward.service_files import ingress_file

            self._follow(ingress_file(settings), lasting.ingress, Topic.INGRESS)
        if settings.egress_dir:
            from containerboot.features.proxy_group import preshutdown
            from containerboot.forward.service_files import egress_file, pings_file

            egress = self._follow(egress_file(settings), lasting.egress, Topic.EGRESS)
            pings = self._follow(pings_file(settings), Fact(Loaded[int]()), Topic.EGRESS, "pings file")
            self.egress_hook = partial(preshutdown, egress, pings, settings.pod_ips)
        if settings.dest_dns_name:
            from containerboot.features.external_name import follow_backends

            self.jobs.append(follow_backends(settings.dest_dns_name, lasting.backends, lasting.troubles))
        if guard := parts.prepared.guard:
            from containerboot.features.kill_switch.feature import KillSwitchApplier

            applier = KillSwitchApplier(guard, lasting.rules_in_place)
            self.jobs.append(converge(applier, lasting.troubles, lasting.tallies[applier.topic]))
        else:
            self.jobs.append(_remove_old_guard(settings, lasting.troubles))
        lasting.notices.report(Kind.DNS, parts.prepared.dns_notices)
        if parts.prepared.dns_notices:
            self.jobs.append(_end_restored_notice(parts.prepared.dns_notices, lasting.notices))
        if parts.secret and settings.pod_name:
            from containerboot.kube.publish import publish_events, publish_summary

            notices, waiting = lasting.notices.current, partial(health.waiting, parts, lasting)
            self.jobs.append(publish_events(settings, parts.secret.server, lasting.all_troubles, notices))
            told = lasting.secret_is_reset, waiting, notices, lambda: lasting.daemon_version
            self.jobs.append(publish_summary(settings, parts.secret, *told))

    def _follow(self, file: MountedFile[T], fact: Fact[Loaded[T]], topic: Topic, what: str = "file") -> "Watcher[T]":
        from containerboot.base.watch import Watcher

        watcher = Watcher(file, fact, self._troubles, Source(topic, what))
        self.jobs.append(watcher.follow())
        return watcher


async def _remove_old_guard(settings: Settings, troubles: Troubles) -> None:
    await asyncio.sleep(UNHURRIED_SECONDS)
    if may_have_old_kill_switch(settings):
        from containerboot.features.kill_switch.undo import remove_kill_switch

        await remove_kill_switch(settings.tunnel, troubles)


async def _end_restored_notice(reasons: Mapping[str, str], notices: Notices) -> None:
    from containerboot.tailscale.resolv_conf import RESTORED

    await asyncio.sleep(RESTORED_SECONDS)
    notices.report(Kind.DNS, {subject: reason for subject, reason in reasons.items() if subject != RESTORED})


async def _explain_blank(path: str, fact: Fact[Loaded[T]]) -> NoReturn:
    """It is no trouble: a ProxyGroup has no such file until its first Ingress."""
    while True:
        loaded = await fact.until(lambda loaded: loaded if loaded.condition is Condition.ABSENT else None)
        log.info(f"TS_SERVE_CONFIG: {path} is applied once it is there. For now {loaded.why}.")
        await fact.until(lambda loaded: loaded.condition is not Condition.ABSENT)
