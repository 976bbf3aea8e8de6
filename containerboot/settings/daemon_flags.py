"""tailscaled's own flags, for `check`. At a start tailscaled judges them itself. A lab test keeps this list in step."""

from collections.abc import Iterator

from containerboot.base.errors import shown
from containerboot.settings.values import closest

SWITCHES = ("cleanup", "encrypt-state", "hardware-attestation", "no-logs-no-support", "syslog", "version")
WITH_VALUE = (
    *("bird-socket", "config", "debug", "outbound-http-proxy-listen", "port", "socket", "socks5-server"),
    *("state", "statedir", "syspolicy-file", "tun", "verbose"),
)


def daemon_flag_mistakes(words: tuple[str, ...]) -> Iterator[str]:
    """It stops at the first, as tailscaled does."""
    rest = iter(words)
    for word in rest:
        name, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            fault = "a word that belongs to no flag", "Write each flag as --name or --name=value"
        elif name not in (*SWITCHES, *WITH_VALUE):
            guess = closest(name, [*SWITCHES, *WITH_VALUE], 0.75)
            fault = f"the unknown flag {shown('--' + name)}", f"Write --{guess}" if guess else "Remove it"
        elif name in SWITCHES:
            continue
        elif (given := value if equals else next(rest, None)) is None:
            fault = f"--{name} with no value", f"Write --{name}=VALUE"
        elif name in ("port", "verbose") and not given.removeprefix("-").isdigit():
            fault = f"--{name}={shown(given)}", "Write a number"
        else:
            continue
        yield f"TS_TAILSCALED_EXTRA_ARGS has {fault[0]}, so tailscaled will not start. {fault[1]}."
        return
