"""Whether each advertised Service has its certificate. Nothing here orders one."""

import asyncio
import time
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from containerboot.base.errors import Problem, shown
from containerboot.base.facts import Changes, Fact
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.serve.cert_expiry import validity
from containerboot.serve.cert_schedule import POLL_SECONDS, Schedule
from containerboot.serve.plan import Served, certificate_domains
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.localapi import CertificateMissing, LocalApi

SOURCE = Source(Topic.CERTIFICATES, "shared")
RECHECK_SECONDS = 10
PAUSE_SECONDS_A_DOMAIN = 0.002  # Each domain's schedule wakes us, and each pass goes over them all.


class _Fault(NamedTuple):
    is_missing: bool  # For the kubelet, one that is expired or unreadable is present.
    why: str = ""


async def check_certificates(
    api: LocalApi,
    bus: Bus,
    troubles: Troubles,
    *,
    cert_share: str,
    served: Fact[Served | None],
    schedules: Fact[dict[str, Schedule]],
    missing: Fact[frozenset[str] | None],
    expiries: Fact[Mapping[str, float]],
) -> NoReturn:
    """`missing` gets the domains for lack of which a Service cannot answer at all.

    A replica that only reads certificates fills in `expiries`.
    """
    generation = await bus.generation.known()

    ends: dict[str, float] = {}

    async def fault_of(domain: str) -> _Fault | None:
        try:
            if cert_share == "ro":
                if valid := validity(await api.certificate(domain, 1)):
                    ends[domain] = valid[1]
            elif generation.has_certificate_status:
                return _Fault(True) if await api.certificate_is_missing(domain) else None
            elif cert_share:
                schedule = schedules.value.get(domain)
                return None if schedule and schedule.certificate.expires else _Fault(True)
        except CertificateMissing:
            return _Fault(True, "is not in its Secret yet")
        except Problem as error:
            return _Fault(False, f"cannot be used: {error}")
        return None

    good_at: dict[str, float] = {}
    while True:
        changes, faults = Changes(served, bus.prefs, schedules), {}
        if served.value and bus.prefs.value:
            domains = certificate_domains(served.value.config, bus.prefs.value.advertised)
            good_at = {each: at for each, at in good_at.items() if time.monotonic() - at < POLL_SECONDS / 2}
            for domain in sorted(domains.keys() - good_at.keys()):
                if fault := await fault_of(domain):
                    faults[domain] = fault
                else:
                    good_at[domain] = time.monotonic()
            if cert_share == "ro":
                ends = {domain: at for domain, at in ends.items() if domain in good_at and domain in domains}
                expiries.set(dict(ends))
            missing.set(frozenset(domain for domain, fault in faults.items() if fault.is_missing and domains[domain]))
            fix = "Replica 0 obtains it: read that Pod's log."
            troubles.report(
                SOURCE,
                {each: f"The certificate for {shown(each)} {why}. {fix}" for each, (_, why) in faults.items() if why},
            )
            await asyncio.sleep(len(domains) * PAUSE_SECONDS_A_DOMAIN)
        await changes.wait(RECHECK_SECONDS if faults else POLL_SECONDS)
