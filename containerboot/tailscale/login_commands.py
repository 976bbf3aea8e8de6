"""Running `tailscale up` and `tailscale set` with the settings' credentials, until the control server has answered."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from containerboot.base import log
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal, Problem, Refused
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.settings.load import read_credential
from containerboot.settings.login import as_credential
from containerboot.settings.model import Settings
from containerboot.settings.values import Hidden
from containerboot.tailscale import saved_login
from containerboot.tailscale.argv import PrefsPlan, cli_argv
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.cli import Busy, LoginPutOff, UnmentionedPrefs, run_cli
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.login_advice import fix_for_refusal
from containerboot.tailscale.password_relay import socket_for_up
from containerboot.tailscale.prefs import keep_trying, set_each
from containerboot.tailscale.saved_login import SERVER
from containerboot.tailscale.tailnet import State

_ONE_TIME_FLAGS = ("reset", "force-reauth")
_URL_POLL_SECONDS = 2
_VERDICT_SECONDS = 5


def would_use_key_in(settings: Settings, stored: Mapping[str, bytes]) -> bool:
    """Return whether the login would take its auth key from the state Secret."""
    login = settings.login
    return bool(stored.get("authkey")) and not (settings.config_dir or login.credentials or "client-id" in login.flags)


class LoginCommands:
    def __init__(
        self,
        settings: Settings,
        api: LocalApi,
        bus: Bus,
        troubles: Troubles,
        is_put_off: Fact[bool],
        stored: Mapping[str, bytes],
    ) -> None:
        """`is_put_off` is true while the service that turns a secret into a key asks us to wait."""
        self._settings = settings
        self._api = api
        self._bus = bus
        self._troubles = troubles
        self._is_put_off = is_put_off
        self.used_checksum = ""  # Of the credential that the control server was last shown.
        self.unfinished: list[asyncio.Task[None]] = []  # Each ends when its flags are set.
        self._credentials = dict(settings.login.credentials)
        if would_use_key_in(settings, stored):
            credential = as_credential(
                f"authkey in Secret {settings.state_secret}", stored["authkey"].decode(errors="replace").strip()
            )
            log.hide(credential.given.value if credential.given else "")
            self._credentials["auth-key"] = credential

    @property
    def has_auth_key(self) -> bool:
        return "auth-key" in self._credentials

    async def checksum(self) -> str:
        """Return the sign of the credential in use, or nothing if there is none that can be read."""
        secrets = []
        for flag, credential in self._credentials.items():
            if flag == "id-token":
                continue  # It is another at every start.
            try:
                is_file_or_text = credential.given or credential.path
                value = (await asyncio.to_thread(read_credential, credential)).value if is_file_or_text else ""
            except Fatal:
                return ""
            secrets.append(value or credential.reference)
        return saved_login.checksum_of(self._settings.login, secrets)

    def sources(self) -> str:
        sources = [credential.source for credential in self._credentials.values()]
        return " and ".join(sources) or ("TS_CLIENT_ID" if "client-id" in self._settings.login.flags else "")

    async def up(
        self, plan: PrefsPlan, *, first: bool, is_patient: bool = True, needs_acceptance: bool = False
    ) -> None:
        """Log in with `tailscale up`. Unless `is_patient`, a passing fault is raised and not waited out."""
        if self._settings.login.refusals:
            raise Fatal(*self._settings.login.refusals)
        flags = {name: value for name, value in plan.up.items() if first or name not in _ONE_TIME_FLAGS}
        tailnet = await self._bus.tailnet.known()
        if tailnet.prefs.control_url and flags.get("reset") != "true":
            flags.setdefault(SERVER, tailnet.prefs.control_url)
        is_forced = tailnet.is_forgotten and not self.has_auth_key
        if is_forced:
            flags["force-reauth"] = "true"  # While tailscaled says Running, `up` would only edit prefs.
        secrets = {}
        for flag, credential in self._credentials.items():
            if credential.reference:
                flags[flag] = credential.reference
            else:
                secrets[flag] = await asyncio.to_thread(read_credential, credential)
        sources = self.sources()
        checksum = await self.checksum()
        log.info(f"Logging in with {sources}" if sources else "Logging in")

        async def run_up() -> None:
            try:
                await self._run_up(flags, secrets, is_patient=is_patient)
            except UnmentionedPrefs as error:
                by_hand = {name: value for name, value in error.flags.items() if name not in secrets}
                await self._run_up(by_hand | flags, secrets, is_patient=is_patient)
            except Refused as error:
                # The CLI prints any refusal that it hears, and tailscaled was still retrying the login before this.
                if not (tailnet.login_is_refused and tailnet.refusal in str(error) and await self._is_accepted_soon()):
                    raise

        try:
            if is_forced:  # Such an `up` waits for a new node key, but a login that had begun already keeps the old.
                await first_to_end(run_up(), self._bus.node.known())
            else:
                await run_up()
            await self.await_verdict(needs_acceptance=needs_acceptance)
        except Refused as error:
            is_the_servers = bool((await self._bus.tailnet.known()).refusal)
            fix = fix_for_refusal(str(error), sources, is_the_servers=is_the_servers)
            raise Fatal(f"Login failed: {error}. {fix}.") from None
        self.used_checksum = checksum or self.used_checksum
        await self.set_flags(plan.after_up)

    async def _is_accepted_soon(self) -> bool:
        with suppress(TimeoutError, Refused):
            async with asyncio.timeout(_VERDICT_SECONDS):
                await self.await_verdict(needs_acceptance=True)
                return True
        return False

    async def await_verdict(self, *, needs_acceptance: bool) -> None:
        """Wait for the control server's answer to the login. On an old map, `up` succeeds before that."""
        bus = self._bus
        shown_url = ""
        before = (await bus.tailnet.known()).refusals
        while True:
            changes = Changes(bus.tailnet, bus.login_is_accepted)
            tailnet = await bus.tailnet.known()
            if tailnet.login_is_refused and tailnet.refusals != before:
                raise Refused(tailnet.refusal.rstrip("."))
            if tailnet.running_node and (bus.login_is_accepted.value or not needs_acceptance):
                return
            needs_person = tailnet.is_forgotten and not self._credentials
            if needs_person:
                with suppress(Problem):
                    url = (await self._api.status()).auth_url
                    if url and url != shown_url:
                        log.relay(f"To authenticate, visit: {url}")
                        shown_url = url
            await changes.wait(_URL_POLL_SECONDS if needs_person else None)  # The bus does not tell us of a URL.

    async def _run_up(self, flags: Mapping[str, str], secrets: Mapping[str, Hidden], *, is_patient: bool) -> None:
        while True:
            try:
                async with socket_for_up(self._settings.socket, flags.get(SERVER, "")) as socket:
                    argv = cli_argv(socket, "up", flags)
                    return await (self._run(argv, secrets) if is_patient else self._run_once(argv, secrets))
            except LoginPutOff:
                log.info("The control server has put the login off. tailscaled tries again when it may.")
            if await self._await_login_in_flight():
                return None

    async def _await_login_in_flight(self) -> bool:
        """Wait while tailscaled retries the login itself. Return False if `up` must run again, for the login URL."""
        while True:
            changes = Changes(self._bus.tailnet)
            tailnet = self._bus.tailnet.value
            if tailnet and tailnet.login_is_refused:
                raise Refused(tailnet.refusal.rstrip("."))
            if tailnet and tailnet.state in (State.NeedsMachineAuth, State.Starting, State.Running):
                return True
            with suppress(Problem):
                if (await self._api.status()).auth_url:
                    return False
            await changes.wait(_URL_POLL_SECONDS)

    async def set_flags(self, flags: Mapping[str, str], retries: asyncio.TaskGroup | None = None) -> None:
        """Run `tailscale set`. A refusal is fatal, unless `retries` is there to run later attempts."""
        try:
            if flags.keys() - {"accept-risk"}:
                await self._run(cli_argv(self._settings.socket, "set", flags), {})
        except Refused as error:
            if retries is None:
                raise Fatal(f"`tailscale set` failed: {error}. Check TS_EXTRA_ARGS.") from None
            refused = await set_each(flags, self.try_set, self._troubles)
            self.unfinished.append(retries.create_task(keep_trying(refused, self.try_set, self._troubles)))

    async def try_set(self, flags: Mapping[str, str]) -> None:
        await run_cli(cli_argv(self._settings.socket, "set", flags), {}, log.debug)

    async def set_tags(self, tags: tuple[str, ...]) -> None:
        try:
            await retry(self._troubles, "set the tags", lambda: self._api.set_prefs(AdvertiseTags=tags))
        except Refused as error:
            why = f"--advertise-tags in TS_EXTRA_ARGS was refused: {error}. Correct the tags."
            self._troubles.set(Source(Topic.CONFIG, "tags"), why)

    async def _run_once(self, argv: list[str], secrets: Mapping[str, Hidden]) -> None:
        await run_cli(argv, secrets, log.relay, self._settings.login_group)

    async def _run(self, argv: list[str], secrets: Mapping[str, Hidden]) -> None:
        async def attempt() -> None:
            try:
                await self._run_once(argv, secrets)
            except Busy:
                self._is_put_off.set(True)
                raise

        log.debug(f"Running {' '.join(argv)}")
        try:
            await retry(self._troubles, f"run `tailscale {argv[2]}`", attempt, 10)
        finally:
            self._is_put_off.set(False)
