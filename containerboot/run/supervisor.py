"""The wiring: read this first.

Two scopes. The outer holds the listeners, the file watchers and shutdown. The inner is one life of the daemon (see
life.py): a crash ends it and drops every receipt, and the next life applies everything again.
"""

import asyncio
import gc
import time
from collections.abc import Callable, Coroutine
from typing import Any

from containerboot import init
from containerboot.base import log
from containerboot.base.errors import Fatal
from containerboot.base.imports import as_if_missing
from containerboot.base.tasks import first_to_end
from containerboot.kube.reissue import KeyReissued
from containerboot.run.life import DaemonEnded, Life
from containerboot.run.preflight import Prepared
from containerboot.run.routes import start_listeners
from containerboot.run.shutdown import shut_down
from containerboot.run.stores import Runtime
from containerboot.tailscale.process import Daemon

CRASH_LIMIT, CRASH_WINDOW_SECONDS = 5, 300


def supervise(prepared: Prepared, daemon: Daemon | None) -> None:
    """Return on a stop that is no failure."""
    # Not asyncio.run: at its end it waits for threads, which may be stuck in a lookup.
    asyncio.new_event_loop().run_until_complete(_run(Runtime(prepared), daemon))


async def _run(runtime: Runtime, daemon: Daemon | None) -> None:
    stop = asyncio.Event()
    for number in init.STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    init.unblock_signals()
    log.debug("Supervisor loaded")
    if daemon:
        runtime.adopt(daemon)
    try:
        if runtime.settings.state_secret:
            # `kubernetes` brings in text detection, archive formats and a YAML parser that it will never call here.
            with as_if_missing("charset_normalizer", "chardet", "bz2", "lzma", "yaml.cyaml"):
                from containerboot.kube.secret import StateSecret

            runtime.secret = StateSecret(runtime.settings)
            log.debug("Kubernetes client loaded")
        gc.freeze()
        gc.enable()
        await start_listeners(runtime)
        await first_to_end(_await_stop(stop), _live_lives(runtime), *_outer_tasks(runtime))
    finally:
        await shut_down(runtime)


async def _await_stop(stop: asyncio.Event) -> None:
    await stop.wait()
    log.info("Stop signal received")


def _outer_tasks(runtime: Runtime) -> list[Coroutine[Any, Any, Any]]:
    settings = runtime.settings
    tasks: list[Callable[[Runtime], Coroutine[Any, Any, Any]]] = []
    if settings.config_dir or settings.serve_config or settings.ingress_path or settings.egress_dir:
        from containerboot.run.files import follow_files

        tasks.append(follow_files)
    if settings.dest_dns_name:
        from containerboot.forward.backends import follow_backends

        tasks.append(follow_backends)
    if runtime.secret and settings.pod_name:
        from containerboot.kube.events import publish_events

        tasks.append(publish_events)
    return [task(runtime) for task in tasks]


async def _live_lives(runtime: Runtime) -> None:
    """Start tailscaled again in place: apps that share our network would lose it in a container restart."""
    crashes: list[float] = []
    while True:
        try:
            await Life(runtime).run()
        except KeyReissued:
            return
        except DaemonEnded as ended:
            if ended.asked_to_stop:
                log.info("tailscaled exited with status 0, so this container does too")
                return
            crashes = [*(at for at in crashes if at > time.monotonic() - CRASH_WINDOW_SECONDS), time.monotonic()]
            if len(crashes) >= CRASH_LIMIT:
                raise Fatal(
                    f"tailscaled {ended}, its {CRASH_LIMIT}th failure in {CRASH_WINDOW_SECONDS // 60} minutes."
                    " Correct what its own lines above name; if it is killed, raise the container's memory limit."
                ) from None
            log.warning(f"tailscaled {ended}. Starting it again.")
            runtime.daemon_restarts += 1
            runtime.store.update(tailnet=None, firewall=None, serve=None, secret=None, loaded_config=None)
            await runtime.kill_daemon()
            await asyncio.sleep(0.25 * (2 ** (len(crashes) - 1) - 1))
