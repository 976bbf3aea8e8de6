"""The loops for what is served and for its certificates. Those that a mode lacks are never imported."""

import asyncio
import os
from collections.abc import Iterator, Set
from functools import partial
from typing import TYPE_CHECKING, Any

from containerboot.base import files
from containerboot.base.errors import Refused, Transient
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Source
from containerboot.run.loops import Loop, Stored, keep, until_stopping
from containerboot.run.stores import Lasting, Parts
from containerboot.settings.model import Settings
from containerboot.tailscale.state import SERVE_RECORD
from containerboot.tailscale.tailnet import Dns, Node

if TYPE_CHECKING:
    from containerboot.serve.plan import Served

RECORD_FILE = "containerboot-serve.json"


def serve_loops(parts: Parts, lasting: Lasting, reset: asyncio.Task[Stored]) -> Iterator[Loop]:
    settings, life = parts.settings, lasting.life
    by_file = None
    if settings.serve_config or settings.auto_advertise:
        from containerboot.serve.apply import ServeApplier

        by_file = keep(lasting, ServeApplier(parts.api, life.bus, life.troubles, **_serve_facts(settings, lasting)))
    # The operator's sites must not wait for the Secret, where a record would be.
    is_operators = settings.serve_config and settings.config_dir and parts.secret
    yield by_file if by_file and is_operators else partial(_follow_shorthand, parts, lasting, reset, by_file)
    if settings.auto_advertise:
        from containerboot.serve.apply import AdvertiseApplier

        advertise = keep(lasting, AdvertiseApplier(parts.api, life.served, life.loaded_config))
        yield partial(until_stopping, lasting, advertise)
    yield from _certificate_loops(parts, lasting)


def _serve_facts(settings: Settings, lasting: Lasting) -> dict[str, Any]:
    return {
        "file": lasting.serve if settings.serve_config else None,
        "accepted": lasting.accepted_serve,
        "receipt": lasting.life.served,
        "stored_bytes": lasting.life.serve_bytes,
        "unlocked_by": [lasting.life.loaded_config],
    }


async def _follow_shorthand(
    parts: Parts, lasting: Lasting, reset: asyncio.Task[Stored], afterwards: Loop | None
) -> None:
    """CONTAINERBOOT_SERVE has work to do when it is set, and when it was set at an earlier start."""
    settings, life, secret = parts.settings, lasting.life, parts.secret
    path, is_undone = os.path.join(settings.daemon_directory, RECORD_FILE), asyncio.Event()

    def read_file() -> bytes | None:
        try:
            return files.read_file(path)
        except Refused:
            return b"?" if os.path.exists(path) else None  # It is named as damaged.

    async def write(record: bytes | None) -> None:
        try:
            if secret:
                await secret.patch({SERVE_RECORD: record})
            elif record or await asyncio.to_thread(read_file):
                await asyncio.to_thread(files.replace_file, path, record)
        except Refused as error:
            raise Transient(f"what it sets must be recorded first, but {error}") from None
        if not (record or settings.serve_words):
            is_undone.set()

    record = (await asyncio.shield(reset)).get(SERVE_RECORD) if secret else await asyncio.to_thread(read_file)
    if settings.serve_words or record:
        from containerboot.features.serve_words.apply import ShorthandApplier

        facts = _serve_facts(settings, lasting)
        applier = ShorthandApplier(settings.serve_words, record, write, parts.api, life.bus, life.troubles, **facts)
        await first_to_end(keep(lasting, applier)(), is_undone.wait())
        life.troubles.set(Source(applier.topic), "")
    if afterwards:
        await afterwards()


def _certificate_loops(parts: Parts, lasting: Lasting) -> Iterator[Loop]:
    settings, life = parts.settings, lasting.life
    is_for_group = settings.cert_share == "rw" and settings.serve_config
    if is_for_group or settings.cert_dir or any(word.needs_certificate for word in settings.serve_words):
        from containerboot.serve.certificates import CertificateKeeper, shared_domains

        keeper = CertificateKeeper(parts.api, lasting.certificates, lasting.troubles, lasting.tallies["certificates"])
        domains_of = shared_domains if is_for_group else partial(_own_domains, settings)
        yield partial(keeper.keep_all, domains_of, life.served, life.bus.tailnet, lasting.readiness_asked_at)
    if settings.cert_dir:
        from containerboot.features.cert_dir import ExportApplier

        facts = life.bus.node, lasting.certificates, lasting.readiness_asked_at, lasting.has_certificate_files
        yield keep(lasting, ExportApplier(settings, parts.api, *facts))
    if settings.serves:
        from containerboot.features.certificates import check_certificates

        yield partial(
            check_certificates,
            parts.api,
            life.bus,
            life.troubles,
            cert_share=settings.cert_share,
            served=life.served,
            schedules=lasting.certificates,
            missing=life.missing_certificates,
            expiries=lasting.expiries,
        )


def _own_domains(settings: Settings, served: "Served | None", node: Node, dns: Dns) -> Set[str] | None:
    """An order takes a while, so the serve config goes first."""
    if settings.serve_words and served is None:
        return None
    name = node.fqdn.rstrip(".")
    words = [word for word in settings.serve_words if word.needs_certificate and dns.cert_domains]
    labels = {word.service.removeprefix("svc:") for word in words} | ({""} if settings.cert_dir else set())
    return {f"{label}.{name.partition('.')[2]}" if label else name for label in labels}
