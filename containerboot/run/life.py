"""One life of tailscaled: reset the Secret, launch, log in, then keep everything in force until the daemon ends."""

import asyncio
import signal
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from containerboot.base import host, log, sockets
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal, Problem, Refused
from containerboot.base.tasks import first_to_end, forever
from containerboot.kube.plan import plan_reset, pod_fields, status_room_bytes
from containerboot.kube.reissue import await_config_login, reissue_auth_key
from containerboot.run.health import why_not_running
from containerboot.run.snapshot import Snapshot
from containerboot.run.stores import Runtime
from containerboot.run.wiring import start_appliers
from containerboot.settings.model import DEFAULT_BOOT_SECONDS
from containerboot.tailscale.bus import follow_bus
from containerboot.tailscale.control import follow_control
from containerboot.tailscale.login import Authenticator
from containerboot.tailscale.process import describe_exit
from containerboot.tailscale.tailnet import State

EXIT_GRACE_SECONDS = 0.2
PERSON_POLL_SECONDS = 1


class DaemonEnded(Exception):
    def __init__(self, how: str, *, asked_to_stop: bool = False) -> None:
        super().__init__(how)
        self.asked_to_stop = asked_to_stop


class Life:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._settings = runtime.settings
        self._store = runtime.store
        self._boot_seconds = (
            DEFAULT_BOOT_SECONDS if self._settings.boot_seconds is None else self._settings.boot_seconds
        )
        # Only the first boot has a deadline. After it, a container restart would only wait for the same things.
        self._deadline = None if runtime.has_booted else asyncio.get_running_loop().time() + self._boot_seconds
        self._answered = False

    async def run(self) -> NoReturn:
        runtime = self._runtime
        stored: dict[str, bytes] = {}
        if runtime.secret:
            async with self._bounded():
                stored = await retry(runtime.troubles, "boot", "prepare the state Secret", self._reset_secret)
        authenticator = Authenticator(runtime, stored)
        self._launch()
        try:
            await first_to_end(self._await_exit(), self._serve(authenticator))
        except Fatal:
            # Whatever was talking to a dying daemon fails first, and is not the cause.
            if (status := await runtime.daemon_exit(EXIT_GRACE_SECONDS)) is not None:
                self._raise_for_exit(status)
            raise
        raise AssertionError("a life ends only with an exception")

    @asynccontextmanager
    async def _bounded(self) -> AsyncIterator[asyncio.Timeout]:
        try:
            async with asyncio.timeout_at(self._deadline) as timeout:
                yield timeout
        except TimeoutError:
            raise Fatal(
                f"Start-up did not finish within TS_BOOT_TIMEOUT ({self._boot_seconds:g} s): {self._why_stuck()}."
                " Correct that, or raise TS_BOOT_TIMEOUT."
            ) from None

    def _why_stuck(self) -> str:
        snapshot = self._store.snapshot
        reasons = [
            trouble.reason.rstrip(".") for trouble in self._runtime.troubles.current() if trouble.source == "boot"
        ]
        if not reasons and self._runtime.secret and not self._runtime.live_daemon:
            return "the API server has not answered"
        detail = snapshot.tailnet.health.login_failure if snapshot.tailnet else ""
        return "; ".join(filter(None, reasons or [why_not_running(snapshot), detail])) or "a step has not answered"

    async def _reset_secret(self) -> dict[str, bytes]:
        """tailscaled starts only after this: if it cannot read the Secret, it registers a second device."""
        secret = self._runtime.secret
        assert secret
        await secret.choose_address()
        stored = await secret.check_access()
        if not secret.writable:
            if stored and Authenticator.would_use_key_in(self._settings, stored):
                raise Fatal(f"{secret.denial(['patch'])} It is needed because the auth key is in that Secret.")
            log.warning(f"{secret.denial(['patch'])} Until then the node runs, but does not report itself there.")
        elif stored is not None:
            config = self._store.snapshot.daemon_config
            auth_key = config.auth_key if config else ""
            await secret.patch(plan_reset(self._settings, self._runtime.prepared.capability, stored, auth_key))
        self._store.update(status_room_bytes=status_room_bytes(stored or {}))
        return stored or {}

    def _launch(self) -> None:
        runtime = self._runtime
        config = runtime.prepared.config
        if not runtime.live_daemon and (runtime.secret or runtime.daemon_restarts):
            # After a crash the file may be one that tailscaled refuses. Start from the last good one; a reload follows.
            newest = self._store.snapshot.daemon_config
            config = runtime.accepted_config or newest
            is_broken = any(trouble.source == "config file" for trouble in runtime.troubles.current())
            environ = runtime.secret.daemon_environ if runtime.secret else {}
            runtime.adopt(runtime.prepared.launch(config, environ, from_copy=is_broken or config != newest))
        self._store.update(loaded_config=config)

    async def _await_exit(self) -> NoReturn:
        status = await self._runtime.daemon_exit()
        assert status is not None
        self._raise_for_exit(status)

    def _raise_for_exit(self, status: int) -> NoReturn:
        if not self._answered and not self._runtime.daemon_restarts:
            suspect = "its config file" if self._settings.config_dir else "TS_TAILSCALED_EXTRA_ARGS"
            raise Fatal(
                f"tailscaled {describe_exit(status)} before it was ready. Its own lines above say why; check {suspect}."
            ) from None
        raise DaemonEnded(describe_exit(status), asked_to_stop=status == 0) from None

    async def _serve(self, authenticator: Authenticator) -> None:
        async with self._bounded():
            await self._await_socket()
        try:
            host.link_cli_socket(self._settings.socket)
        except Refused as error:
            log.warning(str(error))
        await first_to_end(
            self._watch_state_store(), follow_bus(self._runtime), self._boot_and_reconcile(authenticator)
        )

    async def _await_socket(self) -> None:
        """A socket file proves nothing: an earlier run may have left it."""
        delay_seconds = 0.002
        while not sockets.accepts_connections(self._settings.socket):
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(delay_seconds * 1.2, 0.1)

    async def _watch_state_store(self) -> NoReturn:
        def store_failure(snapshot: Snapshot) -> str | None:
            return snapshot.tailnet.health.store_failure if snapshot.tailnet else None

        await self._store.until(lambda snapshot: snapshot.tailnet)
        self._answered = True
        self._runtime.accepted_config = self._store.snapshot.loaded_config
        failure = await self._store.until(store_failure)
        # It has fallen back to memory for good, and with an auth key it is about to register a second device.
        if daemon := self._runtime.live_daemon:
            daemon.send(signal.SIGKILL)
        raise DaemonEnded(f"could not open its stored state ({failure})")

    async def _boot_and_reconcile(self, authenticator: Authenticator) -> None:
        runtime = self._runtime
        async with self._bounded() as limit:
            await first_to_end(self._log_in(authenticator, limit), self._wait_for_people(limit))
        if not runtime.has_booted:
            async with self._bounded():
                await retry(runtime.troubles, "boot", "write device_id to the state Secret", self._write_device_id)
        runtime.has_booted = True
        jobs: list[Coroutine[Any, Any, object]] = [authenticator.stay_logged_in(), follow_control(runtime)]
        await first_to_end(*jobs, *start_appliers(runtime), self._announce())

    async def _log_in(self, authenticator: Authenticator, limit: asyncio.Timeout) -> None:
        if not self._settings.config_dir:
            await authenticator.log_in()
        elif why_not := await await_config_login(self._runtime):
            limit.reschedule(None)
            await reissue_auth_key(self._runtime, why_not)

    async def _wait_for_people(self, limit: asyncio.Timeout) -> NoReturn:
        """Unless TS_BOOT_TIMEOUT is set, a person may take as long as they like to log in or approve."""
        await self._until_a_person_is_needed()
        log.info(f"Waiting for a person: {why_not_running(self._store.snapshot)}")
        if self._settings.boot_seconds is None and self._deadline is not None:
            limit.reschedule(None)
            try:
                await self._store.until(lambda snapshot: snapshot.node)
            finally:
                self._deadline = asyncio.get_running_loop().time() + self._boot_seconds
            limit.reschedule(self._deadline)
        await forever()

    async def _until_a_person_is_needed(self) -> None:
        """Only `status` tells: the bus gives the login URL to the client that asked for it, and not to us."""
        while True:
            await asyncio.sleep(PERSON_POLL_SECONDS)
            try:
                status = await self._runtime.api.status()
            except Problem:
                continue
            if status.auth_url or status.backend_state == State.NeedsMachineAuth.name:
                return

    async def _write_device_id(self) -> None:
        """Before any rule, so that the operator can delete the device of a proxy whose rules never work."""
        node = await self._store.until(lambda snapshot: snapshot.node)
        if secret := self._runtime.writable_secret:
            fields = pod_fields(self._settings, self._runtime.prepared.capability) | {"device_id": node.id.encode()}
            if self._settings.login.once and not self._settings.config_dir:
                fields["authkey"] = None
            await secret.patch(fields)

    async def _announce(self) -> NoReturn:
        if self._settings.udp_gro:
            try:
                await self._runtime.api.tune_udp_gro()
                log.info("UDP GRO forwarding is on")
            except Problem as error:
                log.warning(f"TS_EXPERIMENTAL_ENABLE_FORWARDING_OPTIMIZATIONS had no effect: {error}")
        firewall = await self._store.until(lambda snapshot: snapshot.firewall)
        if self._runtime.writable_secret:
            await self._store.until(lambda snapshot: snapshot.secret and snapshot.secret["device_fqdn"])
        log.info(f"Running as {firewall.node.fqdn.rstrip('.')} ({', '.join(firewall.node.addresses)})")
        log.info("Startup complete, waiting for shutdown signal")
        await forever()
