"""From the environment to an exit code. The cause of a failure is the last line of the log."""

import gc
import os

from containerboot import __version__, init
from containerboot.base import files, host, log, sockets
from containerboot.base.errors import Problem, shortage
from containerboot.base.imports import UNUSED_EXTRAS, as_if_missing, never_load
from containerboot.features import kill_switch
from containerboot.run import preflight
from containerboot.settings.environment import Environment
from containerboot.settings.load import load_settings
from containerboot.settings.model import describe_mode, describe_state
from containerboot.settings.read import VARIABLES, failure_note, read_log_options, report_socket, socket_path
from containerboot.tailscale.process import await_first_answer

FLUSH_SECONDS = 0.5
HEAD_START_SECONDS = 0.3
_NO_THREADS = (
    b"boot: error: No thread can be started. Raise the container's limit on processes (pids); or, if its seccomp"
    b" profile denies clone3, as Docker's did before 20.10.10, update the engine.\n"
)


def run() -> int:
    gc.disable()  # Imports make many objects and no garbage. The supervisor turns it on again.
    never_load("bz2", "lzma", "_uuid")  # shutil and uuid would, and their C libraries take 1 MiB.
    try:
        log.start(*read_log_options(Environment(os.environ, VARIABLES)))
    except RuntimeError:
        os.write(2, _NO_THREADS)
        return 1
    try:
        return _refuse_second_start() or _boot()
    except Problem as error:
        return _fail(*error.args)
    except Exception as error:
        if lack := shortage(error):
            return _fail(f"containerboot cannot go on: {lack}.")
        log.traceback(error)
        return _fail(f"containerboot has a bug: {error!r}. Please report it with the lines above.")
    finally:
        log.flush(FLUSH_SECONDS)


def _refuse_second_start() -> int:
    """Return 1 if an entrypoint runs here already. Even the termination message is left alone, being that one's."""
    path = socket_path(os.environ)
    for name, socket in (("containerboot", report_socket(path)), ("tailscaled", path)):
        if sockets.accepts_connections(socket):
            log.error(
                f"{name} is already running here, on TS_SOCKET={path}, so nothing was changed. To look at it, run"
                " `containerbootctl status`; for a second node, set another TS_SOCKET."
            )
            return 1
    return 0


def _boot() -> int:
    kill_switch.close_first(os.environ)
    files.leave_note(failure_note(socket_path(os.environ)), None)
    settings = load_settings(os.environ, to_run=True)
    log.info(f"containerboot {__version__}: {describe_mode(settings)}, state in {describe_state(settings)}")
    for warning in settings.warnings:
        log.warning(warning)
    with as_if_missing(*UNUSED_EXTRAS):
        prepared = preflight.prepare(settings)
    if init.stop_is_pending():
        return 0
    if daemon := prepared.launch_early():
        # Imports would slow tailscaled's own start. They fit in its wait for the control server instead.
        await_first_answer(settings.socket, HEAD_START_SECONDS)
    with as_if_missing(*UNUSED_EXTRAS):
        from containerboot.run.supervisor import Supervisor  # With asyncio: 72 ms, which the launch must not wait for.

        supervisor = Supervisor(prepared)
    supervisor.run(daemon)
    return 0


def _fail(*reasons: str) -> int:
    if kill_switch.is_closed(os.environ):
        log.info(kill_switch.STAYS_CLOSED)
    for reason in reasons:
        log.error(reason)
    text = "\n".join(map(log.clean, reasons))
    host.write_termination_message(text)
    files.leave_note(failure_note(socket_path(os.environ)), text.encode(errors="replace"))
    return 1
