"""`tailscale up` and `tailscale set`."""

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress

from containerboot.base import limits, log
from containerboot.base.errors import Refused, Transient
from containerboot.base.files import MemoryFile
from containerboot.settings.flags import flag_name
from containerboot.settings.values import Hidden
from containerboot.tailscale.generations import RATE_LIMITED
from containerboot.tailscale.process import start_failure

LONGEST_SHOWN = 2000
LONGEST_LINE_BYTES = 8 * limits.MIB  # Room for the command line that `up` suggests, with thousands of routes.
# The CLI itself calls the control server to turn an OAuth secret or an ID token into a key.
_PASSING_FAULTS = (
    "dial tcp",
    "i/o timeout",
    "connection reset",
    "TLS handshake timeout",
    "failed to connect to local tailscaled",
)
_BUSY = (
    r"(cannot fetch token:|Status:|with status) (429|5\d\d)\b|502 Bad Gateway|503 Service Unavailable"
    r'|oauth2: "(temporarily_unavailable|server_error|slow_down)"'
)


class Busy(Transient):
    """The service that turns a secret into a key answered 429 or 5xx."""


class LoginPutOff(Exception):
    """The control server limits the rate of logins. `up` has ended, but tailscaled tries again by itself."""


class UnmentionedPrefs(Refused):
    """`up` will not run until the prefs that someone set by hand are repeated."""

    def __init__(self, output: list[str]) -> None:
        super().__init__("it must repeat every pref that is not at its default. Add --reset to TS_EXTRA_ARGS")
        import shlex

        suggestion = next((line for line in output if line.startswith("tailscale up")), "")
        try:
            words = shlex.split(suggestion)[2:]
        except ValueError:
            words = []
        self.flags = {flag_name(word): word.partition("=")[2] if "=" in word else "true" for word in words}


async def run_cli(
    argv: list[str], secrets: Mapping[str, Hidden], relay: Callable[[str], None], group: int | None = None
) -> None:
    """Run the CLI to its end, and pass each line to `relay` as it comes: one of them may be the login URL."""
    with ExitStack() as stack:
        files = {
            flag: stack.enter_context(closing(MemoryFile(secret.value.encode()))) for flag, secret in secrets.items()
        }
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                *(f"--{flag}=file:{file.inherited_path}" for flag, file in files.items()),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                pass_fds=[file.descriptor for file in files.values()],
                process_group=0,
                group=group,
                limit=LONGEST_LINE_BYTES,
            )
        except OSError as error:
            raise start_failure("tailscale", error) from None
    output = []
    try:
        assert process.stdout
        async for raw in process.stdout:
            line = raw.decode(errors="replace").rstrip()
            if line:
                output.append(line.strip())
                relay(_cut_short(line))
        status = await process.wait()
    except ValueError:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()  # Its pipe closes only once it has been read.
        raise Refused(f"it printed a line of over {LONGEST_LINE_BYTES // limits.MIB} MiB") from None
    finally:
        if process.returncode is None:
            process.kill()
    if status:
        raise _failure(status, output)


def _cut_short(line: str) -> str:
    """Shorten a line. Secrets are hidden first, since half of one would not be recognised."""
    return line if len(line) <= LONGEST_SHOWN else f"{log.clean(line)[:LONGEST_SHOWN]}..."


def _failure(status: int, output: list[str]) -> Exception:
    text = " ".join(output)
    if "requires mentioning all" in text:
        return UnmentionedPrefs(output)
    if RATE_LIMITED in text:
        return LoginPutOff()
    if busy := next((line for line in output if re.search(_BUSY, line)), None):
        return Busy(f"the control server is busy: {_cut_short(busy)}")
    # A bad flag is named first, and the help follows. Any other cause comes last.
    cause = _cut_short(output[0] if status == 2 else output[-1]) if output else f"it exited with status {status}"
    if status < 0 or any(fault in text for fault in _PASSING_FAULTS):
        return Transient(f"the tailscale command failed: {cause}")
    return Refused(cause.rstrip("."))
