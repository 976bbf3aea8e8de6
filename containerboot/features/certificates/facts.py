"""What is known of certificates. Each fact has one writer, which is named beside it."""

from collections import defaultdict
from collections.abc import Mapping

from containerboot.base.facts import Fact
from containerboot.features.certificates.schedule import Certificate, Schedule


class CertificateFacts:
    def __init__(self) -> None:
        # keeper.py: for each certificate that we obtain, when to ask again.
        self.schedules: Fact[dict[str, Schedule]] = Fact({})
        # stored.py: when each one in tailscaled's state ends.
        self.stored: Fact[Mapping[str, float]] = Fact({})
        # check.py, on a replica that only reads them: when each that tailscaled holds ends, or 0 if none works.
        self.held: Fact[dict[str, float]] = Fact({})
        # check.py: the domains whose Services cannot answer at all. None until this tailscaled has been asked.
        self.missing: Fact[frozenset[str] | None] = Fact(None)
        # directory.py: when the pair in CONTAINERBOOT_CERT_DIR ends, or 0.
        self.exported: Fact[Mapping[str, float]] = Fact({})
        # secrets.py: how often each domain's Secret has changed, and any of them.
        self.secret_changes: defaultdict[str, Fact[int]] = defaultdict(lambda: Fact(0))
        self.all_secret_changes = Fact(0)

    def known(self) -> list[Certificate]:
        ends = {**self.stored.value, **self.held.value}
        by_domain = {domain: Certificate(domain, expires=end) for domain, end in ends.items() if end}
        by_domain |= {domain: schedule.certificate for domain, schedule in self.schedules.value.items()}
        return [by_domain[domain] for domain in sorted(by_domain)]
