"""From the environment to an exit code. The cause of a failure is the last line of the log."""

import gc
import os

from containerboot import __version__, init
from containerboot.base import host, log
from containerboot.base.errors import Problem
from containerboot.base.imports import as_if_missing
from containerboot.run import preflight
from containerboot.settings import load as inputs
from containerboot.settings.modes import describe_mode, describe_state


def run() -> int:
    gc.disable()  # Imports make many objects and no garbage. The supervisor turns it on again.
    log.configure(os.environ)
    try:
        _boot()
    except Problem as error:
        return _fail(*error.args)
    except Exception as error:
        log.traceback(error)
        return _fail(f"containerboot has a bug: {error!r}. Please report it with the lines above.")
    return 0


def _boot() -> None:
    settings = inputs.load_settings(os.environ)
    log.info(f"containerboot {__version__}: {describe_mode(settings)}, state in {describe_state(settings)}")
    for warning in settings.warnings:
        log.warning(warning)
    prepared = preflight.prepare(settings)
    if init.stop_is_pending():
        return
    # With no Secret to reset first, tailscaled starts up while we import the rest of ourselves.
    daemon = None if settings.state_secret else prepared.launch(prepared.config, {})
    # asyncio loads OpenSSL if it can, which is 4 MiB that only `kubernetes` has a use for.
    with as_if_missing("ssl"):
        from containerboot.run.supervisor import supervise

    supervise(prepared, daemon)


def _fail(*reasons: str) -> int:
    for reason in reasons:
        log.error(reason)
    host.write_termination_message("\n".join(map(log.clean, reasons)))
    return 1
