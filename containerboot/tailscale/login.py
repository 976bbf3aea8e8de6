"""Deciding whether to use the saved login or to log in, staying logged in, and applying the environment's prefs."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import NoReturn

from containerboot.base import log, sysctls
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal, Problem, Refused
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Kind, Source, Topic, Troubles
from containerboot.settings.model import Settings
from containerboot.tailscale import saved_login
from containerboot.tailscale.argv import PrefsPlan, plan_prefs
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.login_commands import LoginCommands
from containerboot.tailscale.prefs import set_exit_node
from containerboot.tailscale.saved_login import KEY_CHECKSUM, SERVER, TAILSCALES_SERVER, Server, without_login
from containerboot.tailscale.tailnet import State, Tailnet

VERDICT_SECONDS = 5  # After this, a node that runs on its cached map boots with no answer to its new key.
OTHER_SERVER = Source(Topic.AUTH, "server")
_PATH_FILTERS = ("net.ipv4.conf.all.rp_filter", "net.ipv4.conf.default.rp_filter")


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
        commands: LoginCommands,
        keeping_services: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        self._settings = settings
        self._api = api
        self._bus = bus
        self._troubles = troubles
        self._commands = commands
        self._keeping_services = keeping_services
        self._has_resumed = False
        self._key_trial: asyncio.Task[None] | None = None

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
            nothing_leaks = asyncio.Event()
            is_as_before = recorded.get("exit-node") == plan.exit_node["exit-node"]
            setting = set_exit_node(
                plan.exit_node,
                self._commands.try_set,
                self._api,
                self._troubles,
                nothing_leaks,
                is_as_before=is_as_before,
            )
            self._commands.unfinished.append(tasks.create_task(setting))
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
        login = self._settings.login
        tailnet = await self._bus.tailnet.known()
        status = await retry(self._troubles, "ask tailscaled for its status", self._api.status)
        checksum = await self._commands.checksum()
        self._commands.used_checksum = saved_login.recorded_checksum(recorded, checksum)
        may_log_in = is_first and not login.once
        has_new_key = is_first and not login.ignores_changes and checksum not in ("", self._commands.used_checksum)
        server = saved_login.judge_server(login, tailnet.prefs.control_url, recorded, has_new_key=has_new_key)

        if status.have_node_key and server is Server.MOVES and is_first:
            return await self._move(plan, tailnet.prefs.control_url)
        if not status.have_node_key or _needs_up(tailnet) or (may_log_in and login.flags.get("force-reauth") == "true"):
            return await self._commands.up(plan, first=is_first)
        is_reset = login.flags.get("reset") == "true"
        if has_new_key or (may_log_in and is_reset):
            async with nullcontext() if is_reset else self._keeping_services():
                await self._try_up(plan, tasks, has_new_key=has_new_key)
        if not await self._resume(plan, tasks, keeps_prefs):
            return await self._commands.up(plan, first=False)
        if server is not Server.SAME:
            self._troubles.set(OTHER_SERVER, self._why_not_moved(server, tailnet.prefs.control_url))
            tasks.create_task(self._await_move_by_hand(tailnet.prefs.control_url))
        return None

    def _login_record(self, recorded: Mapping[str, str]) -> dict[str, str]:
        record = {KEY_CHECKSUM: self._commands.used_checksum}
        prefs = self._bus.prefs.value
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
        await self._commands.up(plan._replace(up={**plan.up, SERVER: wanted}), first=True, needs_acceptance=True)

    def _why_not_moved(self, server: Server, saved_url: str) -> str:
        saved = f"the saved login is with {saved_url or TAILSCALES_SERVER}, and the node is still there"
        if server is Server.DROPPED:
            fix = "Put the flag back; or, to move to Tailscale's service, give a key for that."
            return f"--login-server has gone from TS_EXTRA_ARGS, but {saved}. {fix}"
        fix = "start once without TS_AUTH_ONCE" if self._settings.login.ignores_changes else "restart the container"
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
        must_stop = has_new_key and not self._commands.has_auth_key
        what = self._commands.sources() if has_new_key else "--reset in TS_EXTRA_ARGS"
        checksum_before = self._commands.used_checksum

        async def fall_back(error: Problem) -> None:
            self._commands.used_checksum = checksum_before
            why = f"{what} had no effect: {str(error).rstrip('.')}. The saved login stays."
            if has_new_key:
                self._troubles.notice(Kind.AUTH_KEY, {"": why})
            else:
                log.warning(why)
            await retry(self._troubles, "go back to the saved login", partial(self._go_back, must_start=must_stop))

        async def await_verdict() -> None:
            try:
                await self._commands.await_verdict(needs_acceptance=True)
            except Refused as error:
                await fall_back(error)

        try:
            if self._settings.login.refusals:
                raise Fatal(*self._settings.login.refusals)
            if has_new_key:
                await self._leave_control(must_stop=must_stop)
            await self._commands.up(plan, first=True, is_patient=False)
        except Problem as error:
            await fall_back(error)
        else:
            if has_new_key:
                self._key_trial = tasks.create_task(await_verdict())
                await asyncio.wait([self._key_trial], timeout=VERDICT_SECONDS)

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
            async with self._keeping_services():
                await self._commands.up(self._plan({}), first=False)

    async def await_flags_stored(self, plan: PrefsPlan) -> None:
        """Return once a saved login's changed flags are stored. `set` succeeds even if tailscaled drops them."""
        is_retry = False

        async def set_again() -> None:
            for flags in filter(None, (plan.before_exit_node, plan.exit_node)):
                for _ in range(2):  # On a full disk, the repeat takes effect until a restart.
                    with suppress(Refused):  # Refused flags have retries of their own.
                        await self._commands.try_set(flags)
            if plan.tags is not None:
                await self._commands.set_tags(plan.tags)

        async def attempt() -> None:
            nonlocal is_retry
            if is_retry:
                await set_again()
            is_retry = True
            await self._api.check_prefs_are_stored()

        if self._has_resumed:
            await retry(self._troubles, "put the changed flags in force", attempt, 10, Source(Topic.CONFIG, "store"))

    def _plan(self, recorded: Mapping[str, str]) -> PrefsPlan:
        login = self._settings.login
        generation = self._bus.generation.value
        assert generation
        flags = {name: value for name, value in login.flags.items() if generation.takes_flag(name)}
        for name in login.flags.keys() - flags.keys():
            log.warning(f"--{name} in TS_EXTRA_ARGS has no effect, since {generation} is too old for it.")
        if self._settings.has_kill_switch and "1" in map(sysctls.read, _PATH_FILTERS):
            # v1.94 refuses an exit node if any link is strict. We have loosened those on which that matters.
            flags["accept-risk"] = ",".join(filter(None, (flags.get("accept-risk"), "linux-strict-rp-filter")))
        return plan_prefs(login._replace(flags=flags), recorded)

    async def _resume(self, plan: PrefsPlan, tasks: asyncio.TaskGroup, keeps_prefs: bool) -> bool:
        """Carry on with the saved login, and return False if it turns out not to work."""
        log.info("Using the saved login")
        if not keeps_prefs:
            await self._commands.set_flags(plan.before_exit_node, tasks)
            prefs = await self._bus.prefs.known()
            if plan.tags is not None and set(plan.tags) != set(prefs.advertise_tags or ()):
                await self._commands.set_tags(plan.tags)
        await self._bus.tailnet.until(lambda now: now and (now.running_node or _needs_up(now)))
        if self._bus.node.value is None:
            return False
        if plan.skipped and not self._key_trial:
            log.info(f"Skipped, since they only matter at login: {' '.join(f'--{name}' for name in plan.skipped)}")
        self._has_resumed = True
        return True
