"""Whether a tailscaled that we stop now would come back as the same node. One that is running may carry traffic."""

from containerboot.features.context import DaemonRun
from containerboot.features.state import StateStore
from containerboot.tailscale.localapi import Status
from containerboot.tailscale.watchdog import ANSWER_SECONDS


async def why_restart_must_wait(state: StateStore, run: DaemonRun) -> str:
    """Return why tailscaled must be left running, or nothing."""
    if not await state.is_reachable():
        return "It is started again once the API server answers, since it cannot start without that."
    if not (run.stored_id.value and await state.holds_login_of(run.stored_id.value)):
        return "Starting it again would make a new device, since its login is not stored. Restart when you can."
    status = await run.status_call.result(ANSWER_SECONDS)
    if not (isinstance(status, Status) and status.is_online):
        return "It is started again once the control server answers, since it cannot start without that."
    return ""
