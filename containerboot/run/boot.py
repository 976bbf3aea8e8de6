"""Taking one tailscaled from its launch to a node that carries traffic. `Boot._boot` has the steps in order."""

import asyncio
import signal
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from containerboot import __version__
from containerboot.base import host, log, sockets
from containerboot.base.converge import Stopwatch, retry
from containerboot.base.errors import Fatal, Problem, Refused
from containerboot.base.tasks import forever, start_loop, task_group
from containerboot.base.troubles import Source, Topic, why_not_ready
from containerboot.features.context import Context, DaemonRun
from containerboot.forward.routing_rules import has_tailscale_rules
from containerboot.kube.service_account import check_token_for_daemon
from containerboot.run.health import why_not_running
from containerboot.run.launch import Prepared
from containerboot.run.wiring import Features
from containerboot.settings.model import DEFAULT_BOOT_SECONDS
from containerboot.tailscale.bus import follow_bus
from containerboot.tailscale.exit_node import watch_exit_node
from containerboot.tailscale.generations import KNOWN_RELEASES
from containerboot.tailscale.localapi import Status
from containerboot.tailscale.login import Authenticator, await_config_login
from containerboot.tailscale.login_commands import LoginCommands
from containerboot.tailscale.membership import watch_membership
from containerboot.tailscale.prefs import follow_replaced_exit_node
from containerboot.tailscale.process import CleanExit, DaemonEnded, describe_exit
from containerboot.tailscale.supervised import SupervisedDaemon
from containerboot.tailscale.tailnet import State
from containerboot.tailscale.watchdog import await_socket, watch_daemon

if TYPE_CHECKING:
    from containerboot.tailscale.config_model import DaemonConfig

EXIT_GRACE_SECONDS = 0.2
RECORD_SECONDS = 1  # If changed flags take longer to store, boot goes on, and the node is not ready meanwhile.
POLL_SECONDS = 1  # How often the deadline asks whether the login waits for a person.
AWAITED = Source(Topic.CONTROL, "at the start")


class Boot:
    def __init__(self, prepared: Prepared, context: Context, features: Features, run: DaemonRun) -> None:
        self._prepared = prepared
        self._context = context
        self._features = features
        self._run = run
        self._settings = context.settings
        self._api = context.api
        self._state = features.state
        self._bus = run.bus

    async def run_daemon(self) -> NoReturn:
        """Boot, and keep every feature in force. DaemonEnded asks the supervisor for another tailscaled."""
        try:
            async with task_group() as tasks:
                await self._boot(tasks)
                await forever()
        except Fatal:
            # Whatever was talking to a dying tailscaled fails first, and is not the cause.
            tailnet = self._bus.tailnet.value
            daemon = self._run.daemon
            was_killed_by_us = tailnet and tailnet.health.store_failure
            had_answered = self._bus.generation.value and not was_killed_by_us
            if daemon and had_answered and await daemon.exit(EXIT_GRACE_SECONDS) is not None:
                await self._await_exit(daemon)
            raise
        raise AssertionError("a run ends only with an exception")

    async def _boot(self, tasks: asyncio.TaskGroup) -> None:
        run = self._run
        state = self._state
        # Only the first boot has a deadline. After it, a restart of the container would only wait for the same things.
        deadline = tasks.create_task(forever() if run.has_booted else self._enforce_deadline())
        state.start_reset(run, tasks)

        if run.daemon and not run.restarts:  # The entrypoint has launched it already.
            config = self._prepared.config
        else:
            await state.await_reset()  # A tailscaled that cannot read its state would register a second device.
            config = await retry(run.troubles, "start tailscaled", self._launch)
        assert run.daemon
        start_loop(tasks, self._await_exit(run.daemon))

        await await_socket(self._settings.socket, run.socket_is_overdue, has_deadline=not run.has_booted)
        self._watch(run.daemon, tasks)
        await self._await_first_message()
        if config_file := self._features.config_file:
            config_file.note_accepted(run, config)

        for feature in self._features.all:
            for loop in feature.login_loops(run):
                start_loop(tasks, loop, type(feature).__name__)
        await self._log_in(deadline, tasks)
        if not run.has_booted:
            await state.write_device_id(await self._bus.node.known(), run.troubles)
        deadline.cancel()
        run.troubles.set(AWAITED, "")
        run.is_logged_in = run.has_booted = True

        for feature in self._features.all:
            for loop in feature.daemon_loops(run):
                start_loop(tasks, loop, type(feature).__name__)
        await self._announce()

    async def _launch(self) -> "DaemonConfig | None":
        """Start tailscaled, and return the config that it was given."""
        run = self._run
        secret = self._state.secret
        config_file = self._features.config_file
        config = await config_file.for_launch(run) if config_file else None
        started = self._prepared.launch(config, secret.server.daemon_environ if secret else {})
        if run.daemon:
            run.daemon.process.release()
        run.daemon = SupervisedDaemon(started)
        return config

    async def _await_exit(self, daemon: SupervisedDaemon) -> NoReturn:
        """Wait for tailscaled to end, and raise what its exit means for the container."""
        status = await daemon.exit()
        assert status is not None
        if self._bus.tailnet.value is None and not self._run.restarts:
            suspect = "its config file" if self._settings.config_dir else "TS_TAILSCALED_EXTRA_ARGS"
            raise Fatal(
                f"tailscaled {describe_exit(status)} before it was ready. Its own lines above say why; check {suspect}."
            ) from None
        if status:
            raise DaemonEnded(describe_exit(status), was_killed=status == -signal.SIGKILL) from None
        if not (self._context.stopping.value or self._settings.userspace) and await _left_routing_rules(
            self._settings.tunnel
        ):
            raise DaemonEnded("exited without being asked to, as it does when its tunnel is deleted", is_repair=True)
        log.info("tailscaled exited with status 0, so this container does too")
        raise CleanExit

    def _watch(self, daemon: SupervisedDaemon, tasks: asyncio.TaskGroup) -> None:
        """Start to follow tailscaled's bus, its state store, its answers and its exit node."""
        run = self._run
        api = self._api
        bus = self._bus
        settings = self._settings
        start_loop(tasks, follow_bus(api, bus, run.troubles, keep_peers=settings.follows_peers))
        start_loop(tasks, self._kill_without_state(daemon))
        watchdog = partial(watch_daemon, api, run.status_call, bus, run.troubles, self._state.is_reachable)
        start_loop(tasks, self._context.until_stopping(watchdog))
        start_loop(
            tasks, self._context.until_stopping(partial(watch_membership, api, run.status_call, bus, run.troubles))
        )
        start_loop(tasks, watch_exit_node(api, bus, run.exit_node, run.troubles, is_urgent=settings.has_kill_switch))

    async def _kill_without_state(self, daemon: SupervisedDaemon) -> NoReturn:
        """Kill a tailscaled that has fallen back to state in memory, before it registers a second device."""
        failure = await self._bus.tailnet.until(lambda tailnet: tailnet.health.store_failure if tailnet else None)
        daemon.process.send(signal.SIGKILL)
        if self._state.secret:
            check_token_for_daemon()
        raise DaemonEnded(f"could not open its stored state ({failure})")

    async def _await_first_message(self) -> None:
        """Wait for tailscaled's first message, which shows that it took its config and opened its state."""
        try:
            host.link_cli_socket(self._settings.socket)
        except Refused as error:
            log.warning(str(error))
        await self._bus.tailnet.until(lambda tailnet: tailnet and not tailnet.health.store_failure)
        generation = await self._bus.generation.known()
        self._run.version = generation.version
        if generation.is_newer_than_known and not self._run.has_booted:
            log.warning(
                f"{generation} is newer than any that containerboot {__version__} knows ({KNOWN_RELEASES}), and is"
                " treated as the newest of those. If something fails, use a newer containerboot."
            )

    async def _log_in(self, deadline: asyncio.Task[NoReturn], tasks: asyncio.TaskGroup) -> None:
        """Return once the node is running."""
        run = self._run
        state = self._state
        if run.starts_off_by_hand:
            log.info("The node was taken down by hand, and stays so until `tailscale up` or a restart")
            await self._bus.node.known()
        if config_file := self._features.config_file:
            if why_not := await await_config_login(self._bus):
                await state.await_reset()
                await config_file.check_key_is_newest(run.loaded_config.value)
                deadline.cancel()  # The wait for a new key has a limit of its own.
                await config_file.replace_auth_key(why_not, run.loaded_config.value, run.troubles)
            return
        stored = await state.await_reset()
        recorded = await retry(run.troubles, "read the last start's flags", state.read_flags)
        commands = LoginCommands(self._settings, self._api, self._bus, run.troubles, run.login_is_put_off, stored)
        keeping_services = partial(self._features.advertising.kept_through_login, run.troubles)
        authenticator = Authenticator(self._settings, self._api, self._bus, run.troubles, commands, keeping_services)
        plan = await authenticator.log_in(
            recorded, tasks, is_first=not run.has_booted, keeps_prefs=run.flags_are_in_force
        )

        async def record_flags() -> None:
            if plan.differs_from(recorded) and not run.flags_are_in_force:
                await authenticator.await_flags_stored(plan)  # Until then the old record says what must be undone.
            await state.write_flags(plan.record)

        async def await_all_flags() -> None:
            await asyncio.wait([recording, *commands.unfinished])
            run.flags_are_in_force = True

        recording = tasks.create_task(record_flags())
        await asyncio.wait([recording], timeout=RECORD_SECONDS)
        tasks.create_task(await_all_flags())
        start_loop(tasks, self._context.until_stopping(authenticator.stay_logged_in))
        if plan.exit_node and not plan.exit_node["exit-node"].startswith("auto:"):
            start_loop(tasks, follow_replaced_exit_node(plan.exit_node, commands.try_set, run.exit_node))

    async def _announce(self) -> None:
        if self._settings.udp_gro:
            try:
                await self._api.tune_udp_gro()
                log.info("UDP GRO forwarding is on")
            except Problem as error:
                log.warning(f"TS_EXPERIMENTAL_ENABLE_FORWARDING_OPTIMIZATIONS had no effect: {error}")
        node = (await self._run.firewall.known()).node
        await self._state.await_claims()
        log.info(f"Running as {node.fqdn.rstrip('.')} ({', '.join(node.addresses)})")
        log.info("Startup complete, waiting for shutdown signal")

    async def _enforce_deadline(self) -> NoReturn:
        """Raise Fatal at TS_BOOT_TIMEOUT. The default's time does not run while an exit would only do harm."""
        settings = self._settings
        run = self._run
        seconds = settings.boot_seconds or DEFAULT_BOOT_SECONDS
        waited = Stopwatch(5 * POLL_SECONDS)
        has_said = False
        while (left := seconds - waited.read()) > 0:
            await asyncio.sleep(min(left, POLL_SECONDS))
            # Only the status has the login URL: the bus gives that to the client that asked for it, and not to us.
            answer = await run.status_call.result(POLL_SECONDS) if self._bus.tailnet.value else None
            status = answer if isinstance(answer, Status) else Status()
            tailnet = self._bus.tailnet.value
            needs_person = bool(status.auth_url) or status.backend_state == State.NeedsMachineAuth.name
            # Under Docker, an exit strands each app that shares this network. A Pod's network outlives its containers.
            awaits_control = status.have_node_key and not (status.is_online or settings.api_server)
            if needs_person and not has_said:
                log.info(f"Waiting for a person: {why_not_running(settings, tailnet)}")
                has_said = True
            failure = tailnet.health.login_failure if tailnet and awaits_control and not tailnet.refusal else ""
            run.troubles.set(AWAITED, failure and f"The control server cannot be reached yet: {failure}", gist="away")
            is_put_off = run.login_is_put_off.value or (tailnet and tailnet.rate_limit)
            if settings.boot_seconds is None and (needs_person or is_put_off or awaits_control):
                waited = Stopwatch(5 * POLL_SECONDS)
        raise Fatal(
            f"Start-up did not finish within TS_BOOT_TIMEOUT ({seconds:g} s): {self._why_stuck()}."
            " Correct that, or raise TS_BOOT_TIMEOUT."
        )

    def _why_stuck(self) -> str:
        settings = self._settings
        secret = self._state.secret
        tailnet = self._bus.tailnet.value
        reasons = [trouble.reason.rstrip(".") for trouble in why_not_ready(self._run.troubles.current())]
        has_own_route = settings.userspace or settings.has_kill_switch
        if secret and not has_own_route and tailnet and tailnet.running_node and tailnet.prefs.has_exit_node:
            reasons.append(
                "the exit node takes this Pod's traffic to the API server too. Beside --exit-node, give"
                " --exit-node-allow-lan-access if that is on the Pod's subnet, or else keep state in TS_STATE_DIR"
            )
        if not reasons and secret and not self._run.live_daemon:
            return "the API server has not answered"
        return "; ".join(reasons) or why_not_running(settings, tailnet) or "a step has not answered"


async def _left_routing_rules(tunnel: str) -> bool:
    """Return whether tailscaled's routing rules are still in the kernel.

    tailscaled removes them when it is asked to stop. Rules that remain mean that it exited by itself, unless they
    may be those of another tailscaled on this network.
    """
    try:
        return not sockets.other_tunnels(tunnel) and await asyncio.to_thread(has_tailscale_rules)
    except Problem:
        return True
