"""One life of tailscaled, from top to bottom: launch, log in, then keep everything in force until it ends."""

import asyncio
import signal
from functools import partial
from typing import NoReturn

from containerboot import __version__
from containerboot.base import host, log, sockets
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal, Problem, Refused
from containerboot.base.mounted import Condition
from containerboot.base.tasks import forever, task_group
from containerboot.kube.service_account import check_token_for_daemon
from containerboot.run import signing_in, wiring
from containerboot.run.deadline import enforce_deadline
from containerboot.run.loops import until_stopping
from containerboot.run.stores import Lasting, Life, Parts
from containerboot.tailscale.bus import follow_bus
from containerboot.tailscale.generations import KNOWN_RELEASES
from containerboot.tailscale.process import CleanExit, DaemonEnded, describe_exit
from containerboot.tailscale.watchdog import SupervisedDaemon, watch_daemon

EXIT_GRACE_SECONDS = 0.2


async def live(parts: Parts, lasting: Lasting) -> NoReturn:
    try:
        async with task_group() as tasks:
            await _boot(parts, lasting, tasks)
            await forever()
    except Fatal:
        # Whatever was talking to a dying daemon fails first, and is not the cause.
        bus = lasting.life.bus
        has_no_state = bus.tailnet.value and bus.tailnet.value.health.store_failure  # Then it was we who killed it.
        daemon = lasting.daemon if bus.generation.value and not has_no_state else None
        if daemon and await daemon.exit(EXIT_GRACE_SECONDS) is not None:
            await _await_exit(parts, lasting, daemon)
        raise
    raise AssertionError("a life ends only with an exception")


async def _boot(parts: Parts, lasting: Lasting, tasks: asyncio.TaskGroup) -> None:
    settings, life = parts.settings, lasting.life
    # Only the first boot has a deadline. After it, a container restart would only wait for the same things.
    deadline = tasks.create_task(forever() if lasting.has_booted else enforce_deadline(parts, lasting))

    is_early = lasting.daemon is not None and not lasting.daemon_restarts
    if is_early and parts.secret:
        parts.secret.server.prefer_address()
    reset = tasks.create_task(signing_in.reset_secret(parts, lasting))
    if is_early:
        life.loaded_config.set(parts.prepared.config)
    else:
        await reset
        await retry(life.troubles, "start tailscaled", lambda: _launch(parts, lasting))
    assert lasting.daemon
    tasks.create_task(_await_exit(parts, lasting, lasting.daemon))

    await _await_socket(settings.socket)
    tasks.create_task(follow_bus(parts.api, life.bus, life.troubles, keep_peers=settings.follows_peers))
    tasks.create_task(_guard_state_store(parts, life, lasting.daemon))
    tasks.create_task(
        until_stopping(lasting, partial(watch_daemon, parts.api, life.status_call, life.bus, life.troubles))
    )
    await _greet(parts, lasting)
    node_loops = list(wiring.node_loops(parts, lasting, reset))  # Their imports fall in the wait for a login.

    stay_logged_in = await signing_in.log_in(parts, lasting, reset, deadline, tasks)
    if reset.done():  # Otherwise the node had a login before this start, and its rules need not wait.
        await signing_in.write_device_id(parts, lasting, reset.result())
    deadline.cancel()
    life.is_logged_in = lasting.has_booted = True
    tasks.create_task(until_stopping(lasting, stay_logged_in))
    for loop in node_loops:
        tasks.create_task(loop())

    stored = await reset  # No claim is made beside a stale one.
    for loop in wiring.state_loops(parts, lasting, stored):
        tasks.create_task(loop())
    await _announce(parts, life)


async def _launch(parts: Parts, lasting: Lasting) -> None:
    """After a crash the file may be one that tailscaled refuses. Start from the last good one; a reload follows."""
    newest = lasting.config.value
    config = lasting.accepted_config.value or newest.value
    environ = parts.secret.server.daemon_environ if parts.secret else {}
    from_copy = newest.condition is Condition.BROKEN or config != newest.value
    started = parts.prepared.launch(config, environ, from_copy=from_copy)
    if lasting.daemon:
        lasting.daemon.process.release()
    lasting.daemon = SupervisedDaemon(started)
    lasting.life.loaded_config.set(config)


async def _await_exit(parts: Parts, lasting: Lasting, daemon: SupervisedDaemon) -> NoReturn:
    status = await daemon.exit()
    assert status is not None
    if lasting.life.bus.tailnet.value is None and not lasting.daemon_restarts:
        suspect = "its config file" if parts.settings.config_dir else "TS_TAILSCALED_EXTRA_ARGS"
        raise Fatal(
            f"tailscaled {describe_exit(status)} before it was ready. Its own lines above say why; check {suspect}."
        ) from None
    if status:
        raise DaemonEnded(describe_exit(status), was_killed=status == -signal.SIGKILL) from None
    if not lasting.stopping.value and await _left_its_routes(parts):
        raise DaemonEnded("exited without being asked to, as it does when its tunnel is deleted", is_repair=True)
    log.info("tailscaled exited with status 0, so this container does too")
    raise CleanExit


async def _left_its_routes(parts: Parts) -> bool:
    """One that was asked to stop takes its routing rules with it."""
    from containerboot.forward.routing_rules import has_tailscale_rules

    try:
        return not parts.settings.userspace and await asyncio.to_thread(has_tailscale_rules)
    except Problem:
        return True


async def _await_socket(path: str) -> None:
    """A socket file proves nothing: an earlier run may have left it."""
    delay_seconds = 0.002
    while not sockets.accepts_connections(path):
        await asyncio.sleep(delay_seconds)
        delay_seconds = min(delay_seconds * 1.2, 0.1)


async def _guard_state_store(parts: Parts, life: Life, daemon: SupervisedDaemon) -> NoReturn:
    failure = await life.bus.tailnet.until(lambda tailnet: tailnet.health.store_failure if tailnet else None)
    # It has fallen back to memory for good, and with an auth key it is about to register a second device.
    daemon.process.send(signal.SIGKILL)
    if parts.secret:
        check_token_for_daemon()
    raise DaemonEnded(f"could not open its stored state ({failure})")


async def _greet(parts: Parts, lasting: Lasting) -> None:
    """Wait for tailscaled's first message, which shows that it took its config and opened its state."""
    life = lasting.life
    try:
        host.link_cli_socket(parts.settings.socket)
    except Refused as error:
        log.warning(str(error))
    await life.bus.tailnet.until(lambda tailnet: tailnet and not tailnet.health.store_failure)
    lasting.accepted_config.set(life.loaded_config.value)
    generation = await life.bus.generation.known()
    lasting.daemon_version = generation.version
    if generation.is_newer_than_known and not lasting.has_booted:
        log.warning(
            f"{generation} is newer than any that containerboot {__version__} knows ({KNOWN_RELEASES}), and is"
            " treated as the newest of those. If something fails, use a newer containerboot."
        )


async def _announce(parts: Parts, life: Life) -> None:
    if parts.settings.udp_gro:
        try:
            await parts.api.tune_udp_gro()
            log.info("UDP GRO forwarding is on")
        except Problem as error:
            log.warning(f"TS_EXPERIMENTAL_ENABLE_FORWARDING_OPTIMIZATIONS had no effect: {error}")
    node = (await life.firewall.known()).node
    if parts.writable_secret:
        await life.claimed.until(lambda claims: claims and claims.in_service)
    log.info(f"Running as {node.fqdn.rstrip('.')} ({', '.join(node.addresses)})")
    log.info("Startup complete, waiting for shutdown signal")
