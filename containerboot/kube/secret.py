"""The state Secret: what we may do with it, reading it, and changing our keys."""

import asyncio
from contextlib import suppress

import msgspec

from containerboot.base import log
from containerboot.base.converge import until_tick
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.base.facts import Changes, Fact
from containerboot.kube.api import METADATA_ONLY, ApiServer
from containerboot.kube.plan import Patch
from containerboot.kube.summary import SUMMARY_KEY
from containerboot.tailscale.state import stored_prefs

PERMISSION_SECONDS = 60
REVIEW_SECONDS = 15
_PATCH_HEADERS = {"Content-Type": "application/strategic-merge-patch+json", **METADATA_ONLY}
MOST_REPLICAS = 100


class Permissions(msgspec.Struct, frozen=True):
    """What the Pod's service account may do, for `doctor`."""

    unknown: str = ""  # Why the API server could not tell.
    denied: str = ""  # What is lacking on the state Secret, with the fix.
    may_create_events: bool = True


async def _read_secret(server: ApiServer, name: str, absent: tuple[int, ...]) -> dict[str, bytes] | None:
    """Return a Secret's keys, or None if the answer has one of the statuses in `absent`."""
    status, secret = await server.request("GET", server.path("secrets", name), accepted=absent)
    if status in absent:
        return None
    decoded = msgspec.convert(secret.get("data") or {}, dict[str, bytes | None])
    return {key: value or b"" for key, value in decoded.items()}


async def read_if_allowed(server: ApiServer, name: str) -> dict[str, bytes] | None:
    """Return the keys of a Secret that may not be ours to read. Audit tools warn of a refused request, so we ask."""
    return await _read_secret(server, name, absent=(403, 404)) if await server.allowed("get", "secrets", name) else None


class StateSecret:
    def __init__(self, server: ApiServer, name: str) -> None:
        self.server = server
        self.name = name
        self._audit: asyncio.Task[dict[str, bytes] | None] | None = None
        self.summary: bytes | None = None  # As it was last read or written.
        self.is_checked = False
        self.writable = False  # Once true it stays so: a Role that has lost `patch` may get it back.

    async def check_access(self) -> tuple[dict[str, bytes] | None, bool]:
        """Return the Secret's keys (None if tailscaled has yet to create it), and whether we may patch it.

        Raises Fatal if tailscaled could not keep its state there.
        """
        if denied := [verb for verb in ("get", "update") if not await self.server.allowed(verb, "secrets", self.name)]:
            raise Fatal(self.denial(denied))
        may_patch = await self.server.allowed("patch", "secrets", self.name)
        self.is_checked = True
        self.writable = self.writable or may_patch
        stored = await self.read()
        # A create request carries no name, so RBAC cannot grant it by name.
        if stored is None and not await self.server.allowed("create", "secrets"):
            raise Fatal(f"{self.denial(['create'])} Or create the Secret yourself: it does not exist.")
        return stored, may_patch

    async def await_patch_permission(self, readiness_asked_at: Fact[float]) -> None:
        """Return once the Role grants `patch`. We ask every minute, and whenever someone asks for readiness."""
        while not self.writable:
            await Changes(readiness_asked_at).wait(until_tick(PERMISSION_SECONDS))
            with suppress(Transient):
                if await self.server.allowed("patch", "secrets", self.name):
                    log.info(f"The Role now grants patch, so the node reports itself in Secret {self.name}")
                    self.writable = True

    def denial(self, verbs: list[str]) -> str:
        return (
            f"TS_KUBE_SECRET={self.name}: this Pod's service account may not {' or '.join(verbs)} that Secret in"
            f" namespace {self.server.namespace}. Add {' and '.join(verbs)} on secrets to its Role."
        )

    async def read(self) -> dict[str, bytes] | None:
        stored = await _read_secret(self.server, self.name, absent=(404,))
        self.summary = (stored or {}).get(SUMMARY_KEY)
        return stored

    async def keys(self) -> dict[str, bytes]:
        return await self.read() or {}

    async def keys_for_audit(self) -> dict[str, bytes] | None:
        """Read the Secret once for all audits that fall together. Return None in an outage, which is no fault of it."""

        async def read() -> dict[str, bytes] | None:
            try:
                return await self.keys()
            except Transient:
                return None
            finally:
                self._audit = None

        self._audit = self._audit or asyncio.create_task(read())
        return await asyncio.shield(self._audit)

    async def patch(self, fields: Patch) -> None:
        """Change these keys alone. Refused if the Secret would be too large."""
        data = msgspec.to_builtins(fields)
        # With the timeout, a patch that we have given up cannot land after a later one.
        path = f"{self.server.path('secrets', self.name)}?fieldManager=tailscale-container&timeout=10s"
        status, answer = await self.server.request("PATCH", path, {"data": data}, _PATCH_HEADERS, accepted=(413, 422))
        if status == 413 or (status == 422 and "Too long" in answer.get("message", "")):
            raise Refused(f"Secret {self.name} would be larger than 1 MiB")
        if status == 422:
            raise Transient(f"the API server refused a change to Secret {self.name}: {answer.get('message', '')[:300]}")
        self.summary = fields.get(SUMMARY_KEY, self.summary)

    async def write_would_hang(self, timeout_seconds: float) -> bool:
        """Return whether a write would get no answer in time. A dry run meets the same checks, and stores nothing."""
        path = f"{self.server.path('secrets', self.name)}?dryRun=All"
        try:
            async with asyncio.timeout(timeout_seconds):
                await self.server.request("PATCH", path, {"data": {}}, _PATCH_HEADERS)
        except TimeoutError:
            return True
        except Transient:
            pass
        return False

    async def review_permissions(self) -> Permissions:
        """Ask the API server what `doctor` wants to know."""
        try:
            async with asyncio.timeout(REVIEW_SECONDS):
                _, may_patch = await self.check_access()
                may_create_events = await self.server.allowed("create", "events")
        except (Transient, TimeoutError) as error:
            return Permissions(unknown=str(error) or f"the API server gave no answer in {REVIEW_SECONDS} s")
        except Fatal as error:
            return Permissions(denied=str(error))
        denied = "" if may_patch else f"{self.denial(['patch'])} Without it the node cannot report itself."
        return Permissions(denied=denied, may_create_events=may_create_events)

    async def advertised_by_siblings(self) -> frozenset[str] | None:
        """Return the Services that the group's other running replicas advertise, or None if it has no other replica.

        Their Secrets are read by name, since newer operators grant no `list`. Past the last, the Role forbids the name.
        """
        group, _, own = self.name.rpartition("-")
        found: frozenset[str] | None = None
        for ordinal in range(MOST_REPLICAS):
            if ordinal == int(own):
                continue
            stored = await read_if_allowed(self.server, f"{group}-{ordinal}")
            if stored is None and ordinal > int(own):
                break
            if stored is not None:
                prefs = stored_prefs(stored) if stored.get("device_fqdn") else None
                found = (found or frozenset()) | (prefs.advertised if prefs else frozenset())
        return found
