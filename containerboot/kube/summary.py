"""What a Pod says of itself in its state Secret, for `fleet` and `why`. docs/contributing/formats.md has the format."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

SUMMARY_KEY = "containerboot_status"
MOST_LISTED = 5
LONGEST_REASON = 300
MOST_FINDINGS = 100
MOST_EXPLAINED = 20
LONGEST_EXPLANATION = 400
LONGEST_SUBJECT = 100
WRITE_SECONDS = 60  # Once a write is allowed, it has been made within this time.


class Finding(Struct, frozen=True, omit_defaults=True):
    """A trouble or a notice, with what it is about."""

    topic: str
    effect: str  # "notice", "not_ready" or "unhealthy".
    subject: str = ""
    reason: str = ""  # Only the first few have it.


class Summary(Struct, frozen=True):
    version: str
    pod_uid: str = ""
    started: int = 0  # Unix time. It ties this to a Pod that is not told its UID, and is 0 in any other.
    troubles: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    tailscale_version: str = ""
    commit: str = ""
    findings: tuple[Finding, ...] | None = None  # None from a release that does not watch visits.
    unlisted: int = 0  # Findings that did not fit.
    written: int = 0  # Unix time, given only with the next.
    held_until: int = 0  # The Pod has used up its writes, and makes no other before this Unix time.

    def may_be_behind(self, now: float) -> bool:
        return now < self.held_until + WRITE_SECONDS

    def without_times(self) -> "Summary":
        return msgspec.structs.replace(self, written=0, held_until=0)


def parse_summary(raw: bytes | None) -> Summary:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(raw or b"", type=Summary)
    return Summary("")


def shortened(reasons: Sequence[str]) -> tuple[str, ...]:
    listed = [_cut(each, LONGEST_REASON) for each in reasons[:MOST_LISTED]]
    more = len(reasons) - len(listed)
    return (*listed, f"and {more} more") if more else tuple(listed)


def fitted(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Keep what the Secret has room for. The topics take turns, so that a flood of one hides no other."""
    by_topic: dict[str, list[Finding]] = {}
    for each in findings:
        by_topic.setdefault(each.topic, []).append(each)
    turns = [(turn, each) for listed in by_topic.values() for turn, each in enumerate(listed)]
    kept = [each for _, each in sorted(turns, key=lambda pair: pair[0])[:MOST_FINDINGS]]
    return tuple(
        Finding(
            each.topic,
            each.effect,
            each.subject[:LONGEST_SUBJECT],
            _cut(each.reason, LONGEST_EXPLANATION) if number < MOST_EXPLAINED else "",
        )
        for number, each in enumerate(kept)
    )


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[:longest]}..."
