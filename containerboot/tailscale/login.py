"""Logging in, staying so, and applying the environment's prefs."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

from containerboot.base import host, log
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal, Problem, Refused
from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Kind, Notices, Source, Topic, Troubles
from containerboot.settings.load import read_credential
from containerboot.settings.login import as_credential
from containerboot.settings.model import Settings
from containerboot.settings.values import Hidden
from containerboot.tailscale import saved_login
from containerboot.tailscale.argv import PrefsPlan, cli_argv, plan_prefs
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.cli import Busy, LoginPutOff, UnmentionedPrefs, run_cli
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.password_relay import socket_for_up
from containerboot.tailscale.prefs import keep_trying, set_each, set_exit_node
from containerboot.tailscale.saved_login import KEY_CHECKSUM, SERVER, TAILSCALES_SERVER, Server, without_login
from containerboot.tailscale.tailnet import State, Tailnet

_ONE_TIME_FLAGS = ("reset", "force-reauth")
_URL_POLL_SECONDS = 2
VERDICT_SECONDS = 5  # After this, a node that runs on its cached map boots with no answer to its new key.
OTHER_SERVER = Source(Topic.AUTH, "server")
_PATH_FILTERS = ("net.ipv4.conf.all.rp_filter", "net.ipv4.conf.default.rp_filter")


def would_use_key_in(settings: Settings, stored: Mapping[str, bytes]) -> bool:
    """Return whether the login would take its auth key from the state Secret."""
    login = settings.login
    return bool(stored.get("authkey")) and not (settings.config_dir or login.credentials or "client-id" in login.flags)


async def await_logout(api: LocalApi, bus: Bus) -> str:
    """Wait until the node loses its login, and return why. A person's `tailscale logout` does not count."""
    while True:
        tailnet = await bus.tailnet.until(lambda now: now if now and now.is_logged_out else None)
        with suppress(Problem):
            # The bus gives the state first, and the pref that explains it later.
            if (await api.prefs()).is_off_by_hand:
                log.info("The node was logged out by hand, and stays so until `tailscale up` or a restart")
                await bus.node.known()
                continue
        if tailnet.is_deleted:
            return "The node was logged out: its device was deleted from the tailnet"
        return f"The node was logged out: {tailnet.refusal.rstrip('.') or 'its key expired, or its device was removed'}"


async def await_config_login(bus: Bus) -> str:
    """With a config file tailscaled logs in by itself. Wait until the node runs, or return why it never will."""
    tailnet = await bus.tailnet.until(lambda now: now if now and (now.running_node or now.is_logged_out) else None)
    if tailnet.login_is_refused:
        return f"The control server refused the login: {tailnet.refusal.rstrip('.')}"
    return "" if tailnet.running_node else "The node is logged out, and the config file has no AuthKey that works"


def _needs_up(tailnet: Tailnet) -> bool:
    return tailnet.state in (State.NeedsLogin, State.Stopped) or bool(tailnet.refusal) or tailnet.is_forgotten


def _is_out_with_no_refusal(tailnet: Tailnet | None) -> bool:
    return bool(tailnet and tailnet.is_logged_out and not tailnet.login_is_refused)


class Authenticator:
    """Logs in, with the saved login if there is one: `up` refuses a dropped flag, and wipes advertised Services."""

    def __init__(
        self,
        settings: Settings,
        api: LocalApi,
        bus: Bus,
        troubles: Troubles,
        notices: Notices,
        is_put_off: Fact[bool],
        stored: Mapping[str, bytes],
    ) -> None:
        """`is_put_off` is true while the service that turns a secret into a key asks us to wait."""
        self._settings, self._api, self._bus, self._troubles = settings, api, bus, troubles
        self._notices, self._is_put_off, self._has_resumed = notices, is_put_off, False
        self._used_checksum = ""  # Of the credential that the control server was last shown.
        self._key_trial: asyncio.Task[None] | None = None
        self.unfinished: list[asyncio.Task[None]] = []  # Each ends when its flags are set.
        self._credentials = dict(settings.login.credentials)
        if would_use_key_in(settings, stored):
            credential = as_credential(
                f"authkey in Secret {settings.state_secret}", stored["authkey"].decode(errors="replace").strip()
            )
            log.hide(credential.given.value if credential.given else "")
            self._credentials["auth-key"] = credential

    async def log_in(
        self, recorded: Mapping[str, str], tasks: asyncio.TaskGroup, *, is_first: bool, keeps_prefs: bool
    ) -> PrefsPlan:
        """Return once the node runs with its prefs. Flags that cannot be set yet are pursued further in `tasks`.

        With `keeps_prefs`, a saved login's prefs are left as they are.
        """
        plan = self._plan(recorded)
        for change in plan.changes:
            log.info(f"Since the last start, {change}")
        await self._use_or_replace_login(plan, recorded, tasks, is_first=is_first, keeps_prefs=keeps_prefs)
        await self._bus.node.known()
        if plan.exit_node and not (keeps_prefs and self._has_resumed):
            nothing_leaks, is_as_before = asyncio.Event(), recorded.get("exit-node") == plan.exit_node["exit-node"]
            setting = set_exit_node(
                plan.exit_node, self._try_set, self._api, self._troubles, nothing_leaks, is_as_before=is_as_before
            )
            self.unfinished.append(tasks.create_task(setting))
            await nothing_leaks.wait()
        return plan._replace(record={**plan.record, **self._login_record(recorded)})

    async def _use_or_replace_login(
        self,
        plan: PrefsPlan,
        recorded: Mapping[str, str],
        tasks: asyncio.TaskGroup,
        *,
        is_first: bool,
        keeps_prefs: bool,
    ) -> None:
        login, tailnet = self._settings.login, await self._bus.tailnet.known()
        status = await retry(self._troubles, "ask tailscaled for its status", self._api.status)
        checksum = await self._checksum()
        self._used_checksum = saved_login.recorded_checksum(recorded, checksum)
        may_log_in = is_first and not login.once
        has_new_key = may_log_in and checksum not in ("", self._used_checksum)
        server = saved_login.judge_server(login, tailnet.prefs.control_url, recorded, has_new_key=has_new_key)

        if status.have_node_key and server is Server.MOVES and may_log_in:
            return await self._move(plan, tailnet.prefs.control_url)
        if not status.have_node_key or _needs_up(tailnet) or (may_log_in and login.flags.get("force-reauth") == "true"):
            return await self._up(plan, first=is_first)
        if may_log_in and (has_new_key or login.flags.get("reset") == "true"):
            await self._try_up(plan, tasks, has_new_key=has_new_key)
        if not await self._resume(plan, tasks, keeps_prefs):
            return await self._up(plan, first=False)
        if server is not Server.SAME:
            self._troubles.set(OTHER_SERVER, self._why_not_moved(server, tailnet.prefs.control_url))
            tasks.create_task(self._await_move_by_hand(tailnet.prefs.control_url))
        return None

    async def _checksum(self) -> str:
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

    def _login_record(self, recorded: Mapping[str, str]) -> dict[str, str]:
        record, prefs = {KEY_CHECKSUM: self._used_checksum}, self._bus.prefs.value
        if SERVER in self._settings.login.flags:
            record[SERVER] = without_login(self._settings.login.flags[SERVER])
        elif SERVER in recorded and prefs and saved_login.is_same_server(recorded[SERVER], prefs.control_url):
            record[SERVER] = recorded[SERVER]  # The flag has gone, and the node is still there.
        return record

    async def _move(self, plan: PrefsPlan, saved_url: str) -> None:
        """Log in at another server. The node key stays the same, so the old server takes the node back if asked."""
        if self._settings.login.refusals:
            raise Fatal(*self._settings.login.refusals)
        wanted = plan.up.get(SERVER) or TAILSCALES_SERVER
        log.info(f"The saved login is with {saved_url or TAILSCALES_SERVER}. Moving the node to {wanted}.")
        await retry(self._troubles, "leave the old login server", partial(self._leave_control, must_stop=True))
        await self._api.forget_cached_map()
        await self._up(plan._replace(up={**plan.up, SERVER: wanted}), first=True, needs_acceptance=True)

    def _why_not_moved(self, server: Server, saved_url: str) -> str:
        saved = f"the saved login is with {saved_url or TAILSCALES_SERVER}, and the node is still there"
        if server is Server.DROPPED:
            fix = "Put the flag back; or, to move to Tailscale's service, give a key for that."
            return f"--login-server has gone from TS_EXTRA_ARGS, but {saved}. {fix}"
        fix = "start once without TS_AUTH_ONCE" if self._settings.login.once else "restart the container"
        wanted = self._settings.login.flags.get(SERVER, TAILSCALES_SERVER)
        return f"TS_EXTRA_ARGS has --login-server={wanted}, but {saved}. To move it, {fix}."

    async def _await_move_by_hand(self, saved_url: str) -> None:
        await self._bus.prefs.until(lambda prefs: prefs and prefs.control_url != saved_url)
        self._troubles.set(OTHER_SERVER, "")

    async def _leave_control(self, *, must_stop: bool) -> None:
        """End the stream of maps, so that only the next login brings one. While Running, `up` may only edit prefs."""
        await self._api.disconnect_control()
        self._bus.login_is_accepted.set(False)
        if must_stop:
            await self._api.set_prefs(WantRunning=False)

    async def _try_up(self, plan: PrefsPlan, tasks: asyncio.TaskGroup, *, has_new_key: bool) -> None:
        """Run `up` for a new key or for --reset. If that fails, the saved login goes on."""
        services = (await retry(self._troubles, "read the advertised Services", self._api.prefs)).advertised
        must_stop = has_new_key and "auth-key" not in self._credentials
        what, checksum_before = self._sources() if has_new_key else "--reset in TS_EXTRA_ARGS", self._used_checksum

        async def fall_back(error: Problem) -> None:
            self._used_checksum = checksum_before
            why = f"{what} had no effect: {str(error).rstrip('.')}. The saved login stays."
            if has_new_key:
                self._notices.report(Kind.AUTH_KEY, {"": why})
            else:
                log.warning(why)
            await retry(self._troubles, "go back to the saved login", partial(self._go_back, must_start=must_stop))

        async def await_verdict() -> None:
            try:
                await self._await_verdict(needs_acceptance=True)
            except Refused as error:
                await fall_back(error)

        self._bus.login_is_ours = True
        try:
            if self._settings.login.refusals:
                raise Fatal(*self._settings.login.refusals)
            if has_new_key:
                await self._leave_control(must_stop=must_stop)
            await self._up(plan, first=True, is_patient=False)
        except Problem as error:
            await fall_back(error)
        else:
            if has_new_key:
                self._key_trial = tasks.create_task(await_verdict())
                await asyncio.wait([self._key_trial], timeout=VERDICT_SECONDS)
        self._bus.login_is_ours = False
        if self._settings.login.flags.get("reset") != "true":
            await self._advertise_again(services)

    async def _go_back(self, *, must_start: bool) -> None:
        """Offer the saved login alone, since tailscaled would go on offering a key that was refused."""
        if must_start:
            await self._api.set_prefs(WantRunning=True)
        await self._api.register_again()
        with suppress(TimeoutError):
            async with asyncio.timeout(VERDICT_SECONDS):
                await self._bus.tailnet.until(lambda now: now and not _needs_up(now))

    async def stay_logged_in(self) -> NoReturn:
        if self._key_trial:
            await first_to_end(asyncio.wait([self._key_trial]), self._bus.tailnet.until(_is_out_with_no_refusal))
        while True:
            log.warning(f"{await await_logout(self._api, self._bus)}. Logging in again.")
            async with self._api.services_lock:  # A change in between would be wiped, or overwritten with the old list.
                await self._log_in_again()

    async def _log_in_again(self) -> None:
        services = (await retry(self._troubles, "read the advertised Services", self._api.prefs)).advertised
        self._bus.login_is_ours = True
        await self._up(self._plan({}), first=False)
        self._bus.login_is_ours = False
        await self._advertise_again(services)

    async def _advertise_again(self, services: frozenset[str]) -> None:
        if services:  # `up` has wiped them.
            with suppress(Refused):
                await retry(self._troubles, "advertise the Services again", partial(self._api.advertise, services), 10)

    async def await_flags_stored(self, plan: PrefsPlan) -> None:
        """Return once a saved login's changed flags are stored. `set` succeeds even if tailscaled drops them."""
        is_retry = False

        async def attempt() -> None:
            nonlocal is_retry
            for flags in (plan.before_exit_node, plan.exit_node) if is_retry else ():
                for _ in range(2 if flags else 0):  # On a full disk, the repeat takes effect until a restart.
                    with suppress(Refused):  # Refused flags have retries of their own.
                        await self._try_set(flags)
            if is_retry and plan.tags is not None:
                await self._set_tags(plan.tags)
            is_retry = True
            await self._api.check_prefs_are_stored()

        if self._has_resumed:
            await retry(self._troubles, "put the changed flags in force", attempt, 10, Source(Topic.CONFIG, "store"))

    def _plan(self, recorded: Mapping[str, str]) -> PrefsPlan:
        login, generation = self._settings.login, self._bus.generation.value
        assert generation
        flags = {name: value for name, value in login.flags.items() if generation.takes_flag(name)}
        for name in login.flags.keys() - flags.keys():
            log.warning(f"--{name} in TS_EXTRA_ARGS has no effect, since {generation} is too old for it.")
        if self._settings.needs_exit_node and "1" in map(host.sysctl, _PATH_FILTERS):
            # v1.94 refuses an exit node if any link is strict. We have loosened those on which that matters.
            flags["accept-risk"] = ",".join(filter(None, (flags.get("accept-risk"), "linux-strict-rp-filter")))
        return plan_prefs(login._replace(flags=flags), recorded)

    async def _resume(self, plan: PrefsPlan, tasks: asyncio.TaskGroup, keeps_prefs: bool) -> bool:
        """Carry on with the saved login, and return False if it turns out not to work."""
        log.info("Using the saved login")
        if not keeps_prefs:
            await self._set(plan.before_exit_node, tasks)
            prefs = await self._bus.prefs.known()
            if plan.tags is not None and set(plan.tags) != set(prefs.advertise_tags or ()):
                await self._set_tags(plan.tags)
        await self._bus.tailnet.until(lambda now: now and (now.running_node or _needs_up(now)))
        if self._bus.node.value is None:
            return False
        if plan.skipped and not self._key_trial:
            log.info(f"Skipped, since they only matter at login: {' '.join(f'--{name}' for name in plan.skipped)}")
        self._has_resumed = True
        return True

    def _sources(self) -> str:
        sources = [credential.source for credential in self._credentials.values()]
        return " and ".join(sources) or ("TS_CLIENT_ID" if "client-id" in self._settings.login.flags else "")

    async def _up(
        self, plan: PrefsPlan, *, first: bool, is_patient: bool = True, needs_acceptance: bool = False
    ) -> None:
        """Log in with `tailscale up`. Unless `is_patient`, a passing fault is raised and not waited out."""
        if self._settings.login.refusals:
            raise Fatal(*self._settings.login.refusals)
        flags = {name: value for name, value in plan.up.items() if first or name not in _ONE_TIME_FLAGS}
        tailnet = await self._bus.tailnet.known()
        if tailnet.prefs.control_url and flags.get("reset") != "true":
            flags.setdefault(SERVER, tailnet.prefs.control_url)
        if tailnet.is_forgotten and "auth-key" not in self._credentials:
            flags["force-reauth"] = "true"  # While tailscaled says Running, `up` would only edit prefs.
        secrets = {}
        for flag, credential in self._credentials.items():
            if credential.reference:
                flags[flag] = credential.reference
            else:
                secrets[flag] = await asyncio.to_thread(read_credential, credential)
        sources, checksum = self._sources(), await self._checksum()
        log.info(f"Logging in with {sources}" if sources else "Logging in")
        try:
            try:
                await self._run_up(flags, secrets, is_patient=is_patient)
            except UnmentionedPrefs as error:
                by_hand = {name: value for name, value in error.flags.items() if name not in secrets}
                await self._run_up(by_hand | flags, secrets, is_patient=is_patient)
            await self._await_verdict(needs_acceptance=needs_acceptance)
        except Refused as error:
            raise Fatal(f"Login failed: {error}. {self._login_fix(sources)}.") from None
        self._used_checksum = checksum or self._used_checksum
        await self._set(plan.after_up)

    async def _await_verdict(self, *, needs_acceptance: bool) -> None:
        """Wait for the control server's answer to the login. On an old map, `up` succeeds before that."""
        bus, has_shown_url = self._bus, False
        before = (await bus.tailnet.known()).refusals
        while True:
            changes, tailnet = Changes(bus.tailnet, bus.login_is_accepted), await bus.tailnet.known()
            if tailnet.login_is_refused and tailnet.refusals != before:
                raise Refused(tailnet.refusal.rstrip("."))
            if tailnet.running_node and (bus.login_is_accepted.value or not needs_acceptance):
                return
            if tailnet.is_forgotten and not (has_shown_url or self._credentials):
                with suppress(Problem):
                    if url := (await self._api.status()).auth_url:
                        log.relay(f"To authenticate, visit: {url}")
                        has_shown_url = True
            await changes.wait()

    def _login_fix(self, sources: str) -> str:
        tailnet = self._bus.tailnet.value
        key = f"that {sources} is valid, unused and not expired" if sources else ""
        if tailnet and tailnet.refusal:  # The control server said it, so the flags were sound.
            return f"Check {key}" if key else "Set TS_AUTHKEY to a key of this tailnet"
        return f"Check TS_EXTRA_ARGS, TS_ROUTES and TS_HOSTNAME{key and f', and {key}'}"

    async def _run_up(self, flags: Mapping[str, str], secrets: Mapping[str, Hidden], *, is_patient: bool) -> None:
        while True:
            try:
                async with socket_for_up(self._settings.socket, flags.get(SERVER, "")) as socket:
                    argv = cli_argv(socket, "up", flags)
                    return await (self._run(argv, secrets) if is_patient else run_cli(argv, secrets, log.relay))
            except LoginPutOff:
                log.info("The control server has put the login off. tailscaled tries again when it may.")
            if await self._await_login_in_flight():
                return None

    async def _await_login_in_flight(self) -> bool:
        """Wait while tailscaled retries the login itself. Return False if `up` must run again, for the login URL."""
        while True:
            changes, tailnet = Changes(self._bus.tailnet), self._bus.tailnet.value
            if tailnet and tailnet.login_is_refused:
                raise Refused(tailnet.refusal.rstrip("."))
            if tailnet and tailnet.state in (State.NeedsMachineAuth, State.Starting, State.Running):
                return True
            with suppress(Problem):
                if (await self._api.status()).auth_url:
                    return False
            await changes.wait(_URL_POLL_SECONDS)

    async def _set(self, flags: Mapping[str, str], retries: asyncio.TaskGroup | None = None) -> None:
        """Run `tailscale set`. A refusal is fatal, unless `retries` is there to run later attempts."""
        try:
            if flags.keys() - {"accept-risk"}:
                await self._run(cli_argv(self._settings.socket, "set", flags), {})
        except Refused as error:
            if retries is None:
                raise Fatal(f"`tailscale set` failed: {error}. Check TS_EXTRA_ARGS.") from None
            refused = await set_each(flags, self._try_set, self._troubles)
            self.unfinished.append(retries.create_task(keep_trying(refused, self._try_set, self._troubles)))

    async def _try_set(self, flags: Mapping[str, str]) -> None:
        await run_cli(cli_argv(self._settings.socket, "set", flags), {}, log.debug)

    async def _set_tags(self, tags: tuple[str, ...]) -> None:
        try:
            await retry(self._troubles, "set the tags", lambda: self._api.set_prefs(AdvertiseTags=tags))
        except Refused as error:
            why = f"--advertise-tags in TS_EXTRA_ARGS was refused: {error}. Correct the tags."
            self._troubles.set(Source(Topic.CONFIG, "tags"), why)

    async def _run(self, argv: list[str], secrets: Mapping[str, Hidden]) -> None:
        async def attempt() -> None:
            try:
                await run_cli(argv, secrets, log.relay)
            except Busy:
                self._is_put_off.set(True)
                raise

        log.debug(f"Running {' '.join(argv)}")
        try:
            await retry(self._troubles, f"run `tailscale {argv[2]}`", attempt, 10)
        finally:
            self._is_put_off.set(False)
