"""When to ask tailscaled for a shared certificate, and how. Times are Unix times."""

from msgspec import Struct
from msgspec.structs import replace

DAY_SECONDS = 24 * 3600
POLL_SECONDS = 300  # The operator may empty or replace a certificate's Secret at any time.
LONGEST_OUTAGE_WAIT_SECONDS = 300


class Certificate(Struct, frozen=True):
    domain: str
    next_attempt: float = 0.0
    failures: int = 0  # Refusals in a row, which count against the CA's limits.
    expires: float | None = None


class Schedule(Struct, frozen=True):
    certificate: Certificate
    renew_at: float | None = None  # From then on we insist, and so see a failure.
    suggested_at: float = 0.0  # When tailscaled was last left to judge. It follows the CA's advice, but in silence.
    outages: int = 0

    @property
    def has_failed(self) -> bool:
        return bool(self.certificate.failures or self.outages)

    def min_validity_seconds(self, now: float) -> int:
        """Return the validity to demand of tailscaled. 1 orders only a certificate that is missing or expired."""
        expires = self.certificate.expires
        if expires is None or self.renew_at is None:
            return 1
        if now >= self.renew_at:
            return max(int(expires - now), 0) + 3600
        return 0 if now - self.suggested_at >= DAY_SECONDS else 1

    def after_success(self, now: float, demanded: int, validity: tuple[float, float] | None) -> "Schedule":
        expires = validity[1] if validity else None
        renew_at = self.renew_at
        if validity is None:
            renew_at = None
        elif demanded > 1:  # This is as long as the CA gives, and asking again soon would not make it longer.
            renew_at = max(validity[1] - (validity[1] - validity[0]) / 4, now + POLL_SECONDS)
        elif expires != self.certificate.expires:
            renew_at = validity[1] - max((validity[1] - validity[0]) / 4, DAY_SECONDS)
        next_poll = now + POLL_SECONDS
        next_attempt = next_poll if renew_at is None else max(now, min(next_poll, renew_at))
        certificate = Certificate(self.certificate.domain, next_attempt, 0, expires)
        return Schedule(certificate, renew_at, self.suggested_at if demanded else now)

    def after_refusal(self, now: float, retry_after_seconds: float | None) -> "Schedule":
        """Return the schedule after the CA said no. The wait grows fast, but leaves several tries before expiry."""
        failures = self.certificate.failures + 1
        expires = self.certificate.expires
        delay = {1: 60.0, 2: 600.0, 3: 6000.0}.get(failures, DAY_SECONDS)
        if retry_after_seconds is not None:
            delay = min(max(retry_after_seconds, 1), 30 * DAY_SECONDS)
        elif expires and expires > now:
            delay = min(delay, max((expires - now) / 4, 900))
        return replace(self, certificate=replace(self.certificate, next_attempt=now + delay, failures=failures))

    def after_outage(self, now: float) -> "Schedule":
        delay = min(5 << min(self.outages, 6), LONGEST_OUTAGE_WAIT_SECONDS)
        return replace(self, certificate=replace(self.certificate, next_attempt=now + delay), outages=self.outages + 1)
