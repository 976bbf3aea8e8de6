"""The settings of tailscaled's runtime. docs/contributing/performance.md has the measurements behind them.

They help only where tailscaled's own TCP stack carries the traffic, since most of its memory is then garbage. Where the
kernel forwards, its heap is buffers that are hardly touched, and a limit on that saves little for much CPU.
"""

from collections.abc import Mapping

from containerboot.base.limits import MIB

GC_PERCENT = 40  # It grows with the heap, so no size of tailnet can make the collector spin.
# For the entrypoint and a `status`. They take more, but Go's figure includes buffers that it never touches.
OUR_MIB = 24
OUR_SHARE = 12  # Of a large limit we leave one part in this many, since the kernel holds more for more connections.
LEAST_MIB = 64  # Below that the collector never rests.
ROOMY_MIB = 512  # A smaller limit keeps the heap down by itself.
RECEIVE_BUFFER_BYTES = 768 * 1024  # Less saves more CPU, but slows an upload from far away to a busy node.


def plan_runtime(
    memory_bytes: int | None, cores: float | None, environ: Mapping[str, str], *, serves: bool
) -> dict[str, str]:
    """Return the variables to add. One that the user has set wins, and their GOMEMLIMIT keeps Go's own GOGC."""
    chosen = {}
    if memory_bytes:
        mib = memory_bytes // MIB
        chosen["GOMEMLIMIT"] = f"{max(mib - max(OUR_MIB, mib // OUR_SHARE), LEAST_MIB)}MiB"
    if serves and not environ.get("GOMEMLIMIT") and (not memory_bytes or memory_bytes >= ROOMY_MIB * MIB):
        chosen["GOGC"] = str(GC_PERCENT)
    if cores and cores < 1:
        chosen["GOMAXPROCS"] = "1"  # Go takes two, and their idle spinning counts against the limit.
    return {name: value for name, value in chosen.items() if not environ.get(name)}


def plan_receive_buffer(memory_bytes: int | None, cores: float | None, environ: Mapping[str, str]) -> int | None:
    """Return the size for the UDP sockets of a tailscaled that serves sites, or None to leave its own.

    Under a CPU limit it stands still for part of each period, and needs the whole buffer for what arrives meanwhile.
    """
    is_tight = memory_bytes and memory_bytes < ROOMY_MIB * MIB and not environ.get("GOMEMLIMIT")
    return RECEIVE_BUFFER_BYTES if is_tight and not cores else None
