"""TS_SERVE_CONFIG: following the file, planning from it, and naming its likely mistakes."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from containerboot.base import log
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact
from containerboot.base.mounted import Condition, Loaded
from containerboot.base.tasks import Job
from containerboot.base.troubles import Source, Topic
from containerboot.base.watch import MakeWatcher
from containerboot.features import Feature
from containerboot.features.context import Context
from containerboot.features.serve_record import ServeRecord
from containerboot.serve.apply import ServeApplier, ServeTarget
from containerboot.serve.entries import entries_of_file
from containerboot.serve.load import inline_serve, serve_file
from containerboot.serve.mistakes import foreign_hosts, likely_mistakes
from containerboot.serve.model import ServeConfig
from containerboot.serve.plan import ServePlan, plan_serve
from containerboot.tailscale.tailnet import Node


class ServeFile(Feature):
    def __init__(self, context: Context, watch: MakeWatcher, record: ServeRecord | None) -> None:
        self.loaded: Fact[Loaded[ServeConfig]] = Fact(Loaded())
        self._context = context
        self._record = record
        self._watcher = None
        settings = context.settings
        if settings.serve_config_is_inline:
            self.loaded.set(inline_serve(settings))
        else:
            self._watcher = watch(serve_file(settings), self.loaded, context.troubles, Source(Topic.SERVE, "file"))

    def container_loops(self) -> Iterator[Job]:
        if self._watcher:
            yield self._watcher.follow()
            yield _explain_blank(self._context.settings.serve_config, self.loaded)

    async def write(self, target: ServeTarget) -> None:
        await self._context.keep(ServeFileApplier(target, self.loaded, self._record), target.troubles)


class ServeFileApplier(ServeApplier):
    def __init__(self, target: ServeTarget, file: Fact[Loaded[ServeConfig]], record: ServeRecord | None) -> None:
        super().__init__(target)
        self.inputs = file, target.bus.tailnet
        self._file = file
        self._record = record
        self._planned_for: object = None

    async def plan(self) -> ServePlan | None:
        loaded = self._file.value
        node = self._bus.node.value
        tailnet = self._bus.tailnet.value
        if loaded.condition is Condition.UNKNOWN or not (node and tailnet and (dns := tailnet.dns)):
            return None
        is_blank = loaded.condition is Condition.ABSENT
        if self._planned_for == (planned_for := (loaded.value, is_blank, node.fqdn, dns.cert_domains)):
            return None
        self._planned_for = planned_for

        def plan(node: Node) -> ServePlan:
            planned = plan_serve(loaded.value, node, dns, is_blank=is_blank)
            if loaded.value and planned.config:
                for mistake in (*likely_mistakes(loaded.value), *foreign_hosts(planned.config, node.fqdn.rstrip("."))):
                    log.warning(f"TS_SERVE_CONFIG: {mistake}")
            return planned

        return await asyncio.to_thread(plan, node) if loaded.value else plan(node)  # A config may be large.

    async def _put_wanted_in_force(self, wanted: ServePlan) -> None:
        if wanted.config is None or self._record is None:
            await self._put_in_force(wanted)
            return
        ours = entries_of_file(wanted.config)
        with suppress(Transient):  # The file may close access, which must not wait. The second write raises again.
            await self._record.add(ours)
        await self._put_in_force(wanted)
        await self._record.replace(ours)


async def _explain_blank(path: str, file: Fact[Loaded[ServeConfig]]) -> NoReturn:
    """Log each time that the file is absent or empty. That is no trouble: a new ProxyGroup has no such file."""
    while True:
        loaded = await file.until(lambda loaded: loaded if loaded.condition is Condition.ABSENT else None)
        log.info(f"TS_SERVE_CONFIG: {path} is applied once it is there. For now {loaded.why}.")
        await file.until(lambda loaded: loaded.condition is not Condition.ABSENT)
