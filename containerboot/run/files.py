"""Mounted files into the Snapshot. A file that cannot be used leaves the last good value in place."""

import asyncio
import os
from collections.abc import Callable

from containerboot.base import log
from containerboot.base.errors import Refused
from containerboot.base.files import read_file, why_absent
from containerboot.base.tasks import first_to_end, forever
from containerboot.base.watch import hints
from containerboot.forward.services import parse_egress, parse_ingress
from containerboot.run.stores import Runtime
from containerboot.serve.mistakes import likely_mistakes
from containerboot.serve.model import parse_serve
from containerboot.tailscale.config_model import parse_daemon_config

SECOND_LOOK_SECONDS = 0.2

Take = Callable[[Runtime, bytes | None], None]


async def follow_files(runtime: Runtime) -> None:
    settings = runtime.settings
    watched: list[tuple[str, str, str, Take]] = [
        ("config file", "TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR", runtime.prepared.config_path, _take_daemon_config),
        ("ingress file", "TS_INGRESS_PROXIES_CONFIG_PATH", settings.ingress_path, _take_ingress),
        ("egress file", "TS_EGRESS_PROXIES_CONFIG_PATH", settings.egress_path, _take_egress),
    ]
    if settings.serve_config_is_inline:
        _take_serve(runtime, settings.serve_config.encode())
    else:
        watched.append(("serve file", "TS_SERVE_CONFIG", settings.serve_config, _take_serve))
    await first_to_end(forever(), *(_follow(runtime, *each) for each in watched if each[2]))


async def _follow(runtime: Runtime, source: str, setting: str, path: str, take: Take) -> None:
    last: bytes | None = None
    was_read = False
    async for _ in hints(path):
        try:
            read_before, was_read = was_read, False
            raw = read_file(path)
            if last and not raw:
                # Empty means "no services", but is also how a file looks for a moment while it is replaced.
                await asyncio.sleep(SECOND_LOOK_SECONDS)
                raw = read_file(path)
            was_read = True
            if read_before and raw == last:
                continue
            last = raw
            take(runtime, raw)
        except Refused as error:
            runtime.troubles.set(
                source,
                f"{setting}: {path} cannot be used: {error}. What is in force stays until the file is corrected.",
            )
        else:
            runtime.troubles.set(source, "")


def _take_daemon_config(runtime: Runtime, raw: bytes | None) -> None:
    if raw is None:
        raise Refused(why_absent(runtime.prepared.config_path))
    config = parse_daemon_config(raw)
    log.hide(config.auth_key)
    runtime.store.update(daemon_config=config)


def _take_ingress(runtime: Runtime, raw: bytes | None) -> None:
    runtime.store.update(ingress=parse_ingress(raw or b"{}", runtime.store.snapshot.ingress))


def _take_egress(runtime: Runtime, raw: bytes | None) -> None:
    runtime.store.update(egress=parse_egress(raw or b"{}", runtime.store.snapshot.egress))


def _take_serve(runtime: Runtime, raw: bytes | None) -> None:
    path = runtime.settings.serve_config
    config = parse_serve(raw or b"null")
    if config is not None:
        for mistake in likely_mistakes(config):
            log.warning(f"TS_SERVE_CONFIG: {mistake}")
        runtime.store.update(serve_file=config)
        return
    runtime.store.update(serve_file_is_blank=True)
    # A ProxyGroup has no such file until its first Ingress. A missing directory is always a mistake.
    if raw is None and not os.path.isdir(os.path.dirname(path) or "."):
        raise Refused(why_absent(path))
    log.info(
        f"TS_SERVE_CONFIG: {path} {'does not exist' if raw is None else 'is empty'}. It is applied once it is there."
    )
