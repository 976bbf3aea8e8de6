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
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.settings.load import read_credential
from containerboot.settings.login import as_credential
from containerboot.settings.model import Settings
from containerboot.settings.values import Hidden
from containerboot.tailscale.argv import PrefsPlan, cli_argv, plan_prefs
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.cli import Busy, LoginPutOff, UnmentionedPrefs, run_cli
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.prefs import keep_trying, set_each, set_exit_node
from containerboot.tailscale.tailnet import State, Tailnet

_ONE_TIME_FLAGS = ("reset", "force-reauth")
_URL_POLL_SECONDS = 2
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
        if tailnet.health.is_deleted:
            return "The node was logged out: its device was deleted from the tailnet"
        return f"The node was logged out: {tailnet.refusal.rstrip('.') or 'its key expired, or its device was removed'}"


async def await_config_login(bus: Bus) -> str:
    """With a config file tailscaled logs in by itself. Wait until the node runs, or return why it never will."""
    tailnet = await bus.tailnet.until(lambda now: now if now and (now.running_node or now.is_logged_out) else None)
    if tailnet.login_is_refused:
        return f"The control server refused the login: {tailnet.refusal.rstrip('.')}"
    return "" if tailnet.running_node else "The node is logged out, and the config file has no AuthKey that works"


def _needs_up(tailnet: Tailnet) -> bool:
    return tailnet.state in (State.NeedsLogin, State.Stopped) or bool(tailnet.refusal)


class Authenticator:
    """Logs in, with the saved login if there is one: `up` refuses a dropped flag, and wipes advertised Services."""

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
        self._settings, self._api, self._bus, self._troubles = settings, api, bus, troubles
        self._is_put_off, self._has_resumed = is_put_off, False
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
        login = self._settings.login
        tailnet = await self._bus.tailnet.known()
        plan = self._plan(recorded)
        status = await retry(self._troubles, "ask tailscaled for its status", self._api.status)
        insists = is_first and not login.once and any(login.flags.get(flag) == "true" for flag in _ONE_TIME_FLAGS)
        for change in plan.changes:
            log.info(f"Since the last start, {change}")
        if not status.have_node_key or _needs_up(tailnet) or (insists and login.flags.get("force-reauth") == "true"):
            await self._up(plan, first=is_first)
        elif not ((insists and await self._reset_prefs(plan)) or await self._resume(plan, tailnet, tasks, keeps_prefs)):
            await self._up(plan, first=False)
        await self._bus.node.known()
        if plan.exit_node and not (keeps_prefs and self._has_resumed):
            nothing_leaks, is_as_before = asyncio.Event(), recorded.get("exit-node") == plan.exit_node["exit-node"]
            setting = set_exit_node(
                plan.exit_node, self._try_set, self._api, self._troubles, nothing_leaks, is_as_before=is_as_before
            )
            self.unfinished.append(tasks.create_task(setting))
            await nothing_leaks.wait()
        return plan

    async def stay_logged_in(self) -> NoReturn:
        while True:
            log.warning(f"{await await_logout(self._api, self._bus)}. Logging in again.")
            async with self._api.services_lock:  # A change in between would be wiped, or overwritten with the old list.
                await self._log_in_again()

    async def _log_in_again(self) -> None:
        services = (await retry(self._troubles, "read the advertised Services", self._api.prefs)).advertised
        self._bus.login_is_ours = True
        await self._up(self._plan({}), first=False)
        self._bus.login_is_ours = False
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

    async def _reset_prefs(self, plan: PrefsPlan) -> bool:
        """Run `up` for --reset, and return whether it worked. A failure must not stop a saved login that works."""
        try:
            await self._up(plan, first=True, is_patient=False)
        except Problem as error:
            log.warning(f"--reset in TS_EXTRA_ARGS had no effect: {error}")
            return False
        return True

    async def _resume(self, plan: PrefsPlan, tailnet: Tailnet, tasks: asyncio.TaskGroup, keeps_prefs: bool) -> bool:
        """Carry on with the saved login, and return False if it turns out not to work."""
        log.info("Using the saved login")
        if not keeps_prefs:
            await self._set(plan.before_exit_node, tasks)
            if plan.tags is not None and set(plan.tags) != set(tailnet.prefs.advertise_tags or ()):
                await self._set_tags(plan.tags)
        await self._bus.tailnet.until(lambda now: now and (now.running_node or _needs_up(now)))
        if self._bus.node.value is None:
            return False
        self._explain_skipped(plan, tailnet)
        self._has_resumed = True
        return True

    def _explain_skipped(self, plan: PrefsPlan, tailnet: Tailnet) -> None:
        if plan.skipped:
            log.info(f"Skipped, since they only matter at login: {' '.join(f'--{name}' for name in plan.skipped)}")
        wanted, saved = plan.up.get("login-server", "").rstrip("/"), tailnet.prefs.control_url.rstrip("/")
        if wanted and wanted != saved:
            log.warning(
                f"TS_EXTRA_ARGS has --login-server={wanted}, but the saved login is with {saved}, and stays so."
                " To move the node, add --force-reauth for one start, without TS_AUTH_ONCE."
            )

    async def _up(self, plan: PrefsPlan, *, first: bool, is_patient: bool = True) -> None:
        """Log in with `tailscale up`. Unless `is_patient`, a passing fault is raised and not waited out."""
        if self._settings.login.refusals:
            raise Fatal(*self._settings.login.refusals)
        flags = {name: value for name, value in plan.up.items() if first or name not in _ONE_TIME_FLAGS}
        secrets = {}
        for flag, credential in self._credentials.items():
            if credential.reference:
                flags[flag] = credential.reference
            else:
                secrets[flag] = await asyncio.to_thread(read_credential, credential)
        sources = " and ".join(credential.source for credential in self._credentials.values())
        log.info(f"Logging in with {sources}" if sources else "Logging in")
        try:
            try:
                await self._run_up(flags, secrets, is_patient=is_patient)
            except UnmentionedPrefs as error:
                by_hand = {name: value for name, value in error.flags.items() if name not in secrets}
                await self._run_up(by_hand | flags, secrets, is_patient=is_patient)
            await self._await_verdict()
        except Refused as error:
            raise Fatal(f"Login failed: {error}. {self._login_fix(sources)}.") from None
        await self._set(plan.after_up)

    async def _await_verdict(self) -> None:
        """Wait for the control server's answer to the login. On a cached map, `up` succeeds before that."""
        before = (await self._bus.tailnet.known()).refusals

        def has_verdict(now: Tailnet | None) -> Tailnet | None:
            return now if now and (now.running_node or (now.login_is_refused and now.refusals != before)) else None

        if (tailnet := await self._bus.tailnet.until(has_verdict)).login_is_refused:
            raise Refused(tailnet.refusal.rstrip("."))

    def _login_fix(self, sources: str) -> str:
        tailnet = self._bus.tailnet.value
        key = f"that {sources} is valid, unused and not expired" if sources else ""
        if tailnet and tailnet.refusal:  # The control server said it, so the flags were sound.
            return f"Check {key}" if key else "Set TS_AUTHKEY to a key of this tailnet"
        return f"Check TS_EXTRA_ARGS, TS_ROUTES and TS_HOSTNAME{key and f', and {key}'}"

    async def _run_up(self, flags: Mapping[str, str], secrets: Mapping[str, Hidden], *, is_patient: bool) -> None:
        while True:
            try:
                if not is_patient:
                    return await run_cli(cli_argv(self._settings, "up", flags), secrets, log.relay)
                return await self._run("up", flags, secrets)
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
                await self._run("set", flags, {})
        except Refused as error:
            if retries is None:
                raise Fatal(f"`tailscale set` failed: {error}. Check TS_EXTRA_ARGS.") from None
            refused = await set_each(flags, self._try_set, self._troubles)
            self.unfinished.append(retries.create_task(keep_trying(refused, self._try_set, self._troubles)))

    async def _try_set(self, flags: Mapping[str, str]) -> None:
        await run_cli(cli_argv(self._settings, "set", flags), {}, log.debug)

    async def _set_tags(self, tags: tuple[str, ...]) -> None:
        try:
            await retry(self._troubles, "set the tags", lambda: self._api.set_prefs(AdvertiseTags=tags))
        except Refused as error:
            raise Fatal(f"--advertise-tags in TS_EXTRA_ARGS was refused: {error}. Correct the tags.") from None

    async def _run(self, command: str, flags: Mapping[str, str], secrets: Mapping[str, Hidden]) -> None:
        argv = cli_argv(self._settings, command, flags)

        async def attempt() -> None:
            try:
                await run_cli(argv, secrets, log.relay)
            except Busy:
                self._is_put_off.set(True)
                raise

        log.debug(f"Running {' '.join(argv)}")
        try:
            await retry(self._troubles, f"run `tailscale {command}`", attempt, 10)
        finally:
            self._is_put_off.set(False)
