"""What tailscaled logs when it cannot pass a visit on. It logs nothing of a visit that passes."""

import re
from enum import Enum, auto
from typing import NamedTuple

LONGEST_ERROR = 200
GAVE_UP = "context canceled"
NO_CERTIFICATE = "tailscaled had no certificate to show"
# A line without one of these is not parsed at all.
SIGNS = rb"proxy error|failed to TCP proxy|TLS handshake error|Drop: TCP|rejected due to"
_END = r"\[?([0-9A-Za-z_.:-]+?)\]?:([0-9]{1,5})"
# Whoever scans a port, or speaks another protocol to it, causes these.
_VISITORS_OWN = (
    r"EOF|unexpected EOF|(read|write) tcp|tls: |(local|remote) error|client sent|no SNI|no webserver|context "
)
_ENDED_UPLOAD = r"readfrom .*: (unexpected EOF|context canceled|stream error.*|client disconnected)$"  # By its sender.


class Stage(Enum):
    """Where a visit has ended."""

    FILTER = auto()  # This node's packet filter dropped it.
    PEERS_FILTER = auto()  # The filter of the peer that this node sent it on to did.
    HANDSHAKE = auto()  # tailscaled had no certificate to show.
    DIAL = auto()  # The backend took no connection.
    EXCHANGE = auto()  # The backend took the connection, and gave no usable answer.


class FailedVisit(NamedTuple):
    stage: Stage
    error: str
    host: str = ""  # Where it was going, if the line says. A Unix socket's path stands here, with no port.
    port: int = 0
    visitor: str = ""  # Only a filter's line has it. It tells a new visit from a packet that was sent again.


def parse_line(line: str) -> FailedVisit | None:
    line = line[:2000].partition("\n")[0]
    if found := re.search(r"http: proxy error: (.*)", line):
        return None if re.match(_ENDED_UPLOAD, found[1]) else _at_backend(found[1])
    if found := re.search(r"failed to TCP proxy port [0-9]+ \(from \S+\) to (\S+): (.*)", line):
        host, port = _end_of(found[1])
        return FailedVisit(Stage.DIAL, _cause(found[2]), host, port)
    if found := re.search(r"http: TLS handshake error from \S+: (.*)", line):
        error = f"{NO_CERTIFICATE}: {found[1]}"[:LONGEST_ERROR]
        return None if re.match(_VISITORS_OWN, found[1]) else FailedVisit(Stage.HANDSHAKE, error)
    if found := re.search(r"Drop: TCP\{(\S+) > (\S+)\} [0-9]+ (.*)", line):
        return FailedVisit(Stage.FILTER, found[3][:LONGEST_ERROR], *_end_of(found[2]), visitor=found[1])
    if found := re.search(r"flow TCP (\S+) > (\S+) (rejected due to .*)", line):
        return FailedVisit(Stage.PEERS_FILTER, found[3][:LONGEST_ERROR], *_end_of(found[2]), visitor=found[1])
    return None


def _at_backend(error: str) -> FailedVisit:
    if found := re.match(rf"dial tcp[46]? {_END}: ", error):
        return FailedVisit(Stage.DIAL, _cause(error), found[1], int(found[2]))
    if found := re.match(r"dial (?:tcp[46]?: lookup|unix) ([^\s:]+)", error):
        return FailedVisit(Stage.DIAL, _cause(error), found[1])
    if found := re.search(rf"->{_END}: ", error):
        return FailedVisit(Stage.EXCHANGE, error[found.end() :][:LONGEST_ERROR], found[1], int(found[2]))
    return FailedVisit(Stage.EXCHANGE, error[:LONGEST_ERROR])


def _cause(error: str) -> str:
    return re.sub(r"^dial \w+( \S+)?: (connect: )?", "", error)[:LONGEST_ERROR]


def _end_of(text: str) -> tuple[str, int]:
    if text.startswith("unix:/"):
        return text.removeprefix("unix:"), 0
    found = re.fullmatch(_END, text)
    return (found[1], int(found[2])) if found else ("", 0)
