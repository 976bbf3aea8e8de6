"""CONTAINERBOOT_CERT_DIR: the node's certificate and key as files, for a program that ends TLS by itself."""

import asyncio
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.files import read_file
from containerboot.base.tasks import Job
from containerboot.base.troubles import Effect, Lack, Topic
from containerboot.features import Feature
from containerboot.features.certificates.expiry import expiry_of
from containerboot.features.certificates.facts import CertificateFacts
from containerboot.features.context import Context, DaemonRun
from containerboot.tailscale.tailnet import Node

CHAIN = "tls.crt"
KEY = "tls.key"
CURRENT = "..data"
GIVEN = ".owner"  # Beside a pair whose owner CONTAINERBOOT_CERT_OWNER has set, so that this ends with the setting.
AUDIT_SECONDS = 60


class CertDir(Feature):
    def __init__(self, context: Context, facts: CertificateFacts) -> None:
        self._context = context
        self._facts = facts

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._context.keep(CertDirApplier(self._context, run.bus.node, self._facts), run.troubles)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if max(self._facts.exported.value.values(), default=0) < time.time():
            directory = self._context.settings.cert_dir
            yield Lack(Topic.CERT_DIR, f"{CHAIN} and {KEY} are not in {directory} yet", Effect.UNHEALTHY)


class CertDirApplier(Applier[tuple[str, float]]):
    """Writes the files whenever the certificate changes. Its plan is the domain, and when its certificate expires."""

    topic = Topic.CERT_DIR
    failure = "The certificate is not in CONTAINERBOOT_CERT_DIR yet"
    audit_seconds = AUDIT_SECONDS
    refusal_retry_seconds = 10

    def __init__(self, context: Context, node: Fact[Node | None], facts: CertificateFacts) -> None:
        self.inputs = (node, facts.schedules)
        self.audit_inputs = (context.readiness_asked_at,)
        self._directory = context.settings.cert_dir
        self._owner = context.settings.cert_owner
        self._api = context.api
        self._node = node
        self._schedules = facts.schedules
        self._exported = facts.exported
        self._chain = b""

    async def plan(self) -> tuple[str, float] | None:
        if not self._node.value:
            return None
        domain = self._node.value.fqdn.rstrip(".")
        if (schedule := self._schedules.value.get(domain)) and schedule.certificate.expires:
            return domain, schedule.certificate.expires
        self._exported.set({domain: await asyncio.to_thread(self._expiry_of_old_pair, domain)})
        return None

    async def apply(self, wanted: tuple[str, float], done: tuple[str, float] | None) -> None:
        key, start, rest = (await self._api.certificate(wanted[0], 1, with_key=True)).partition(b"-----BEGIN CERT")
        if not (key and rest):
            raise Transient("tailscaled gave no key and certificate")
        self._chain = start + rest
        try:
            if await asyncio.to_thread(self._store, key):
                log.info(f"Wrote {CHAIN} and {KEY} for {wanted[0]} to {self._directory}")
        except OSError as error:
            raise Refused(
                f"CONTAINERBOOT_CERT_DIR={self._directory} cannot be written: {error.strerror}. Mount a volume there"
                " that this container may write to; for CONTAINERBOOT_CERT_OWNER it needs CHOWN."
            ) from None
        self._exported.set(dict([wanted]))

    async def is_intact(self, done: tuple[str, float]) -> bool:
        if not (is_intact := await asyncio.to_thread(self._holds_pair)):
            self._exported.set({done[0]: 0})
        return is_intact

    def _expiry_of_old_pair(self, domain: str) -> float:
        """Return until when the app can use the files that an earlier start wrote, or 0."""
        has_key = os.path.isfile(os.path.join(self._directory, KEY))
        return expiry_of(os.path.join(self._directory, CHAIN), domain) if has_key else 0

    def _holds_pair(self) -> bool:
        """Return whether the directory has the current files. The key is not read, since it may be another user's."""
        with suppress(OSError, Refused):
            key = os.stat(os.path.join(self._directory, KEY))
            is_owned = (key.st_uid, key.st_gid) == self._owner if self._owner else not self._was_given_by_us()
            return is_owned and key.st_size > 0 and read_file(os.path.join(self._directory, CHAIN)) == self._chain
        return False

    def _was_given_by_us(self) -> bool:
        return os.path.exists(os.path.join(self._directory, CURRENT, GIVEN))

    def _access_to_key(self) -> tuple[tuple[int, int], int]:
        """Return the next key's owner and mode. Unless a setting names the owner, they are as the app made them."""
        if self._owner:
            # Databases take a key that only its owner may read, or one of root's that its group may read too.
            return self._owner, 0o640 if self._owner[0] == 0 else 0o600
        with suppress(OSError):
            if not self._was_given_by_us():
                key = os.stat(os.path.join(self._directory, KEY))
                return (key.st_uid, key.st_gid), key.st_mode & 0o666
        return (-1, -1), 0o600

    def _store(self, key: bytes) -> bool:
        """Write both files in one step, as the kubelet does: through one link. Return False if they were current."""
        if self._holds_pair():
            return False
        fresh = f"..{time.time_ns()}"
        os.makedirs(os.path.join(self._directory, fresh))
        try:
            os.chmod(os.path.join(self._directory, fresh), 0o755)
            owner, mode = self._access_to_key()
            self._write(f"{fresh}/{KEY}", key, owner, mode)
            self._write(f"{fresh}/{CHAIN}", self._chain, self._owner or (-1, -1), 0o644)
            if self._owner:
                self._write(f"{fresh}/{GIVEN}", b"", (-1, -1), 0o600)
            for name, target in ((CURRENT, fresh), (KEY, f"{CURRENT}/{KEY}"), (CHAIN, f"{CURRENT}/{CHAIN}")):
                os.symlink(target, link := os.path.join(self._directory, fresh, "link"))
                os.replace(link, os.path.join(self._directory, name))
        finally:
            self._remove_unused()
        return True

    def _write(self, name: str, content: bytes, owner: tuple[int, int], mode: int) -> None:
        descriptor = os.open(os.path.join(self._directory, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, mode)
            try:
                os.fchown(descriptor, *owner)
            except PermissionError:
                if self._owner:
                    raise
                log.warning(
                    f"The new {KEY} is not user {owner[0]}'s, as the last was. That needs the CHOWN capability."
                )
            os.fsync(descriptor)

    def _remove_unused(self) -> None:
        in_use = os.path.basename(os.path.realpath(os.path.join(self._directory, CURRENT)))
        for name in os.listdir(self._directory):
            if re.fullmatch(r"\.\.[0-9]+", name) and name != in_use:
                shutil.rmtree(os.path.join(self._directory, name), ignore_errors=True)
