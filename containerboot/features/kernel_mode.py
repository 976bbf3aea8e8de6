"""Keeping the kernel's forwarding on, for each family that needs it."""

from containerboot.base import host, log
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused
from containerboot.base.facts import Fact
from containerboot.base.troubles import Topic
from containerboot.forward.ruleset import Commit
from containerboot.forward.sysctls import needs_in_force
from containerboot.forward.tables import AUDIT_SECONDS
from containerboot.settings.model import Settings
from containerboot.tailscale.tailnet import Prefs


class ForwardingApplier(Applier[dict[int, str]]):
    topic = Topic.FORWARDING
    audit_seconds = refusal_retry_seconds = AUDIT_SECONDS

    def __init__(self, settings: Settings, prefs: Fact[Prefs | None], commit: Fact[Commit | None]) -> None:
        self.inputs = prefs, commit
        self._settings, self._prefs, self._commit = settings, prefs, commit

    async def plan(self) -> dict[int, str]:
        prefs, commit = self._prefs.value, self._commit.value
        routes = (prefs and prefs.advertise_routes) or ()
        has_ipv6_uplink = bool(routes and host.ipv6_default_routes())
        return needs_in_force(self._settings, routes, commit.rules if commit else None, ipv6_uplink=has_ipv6_uplink)

    async def apply(self, wanted: dict[int, str], done: dict[int, str] | None) -> None:
        refusals = []
        for needed, reason in sorted(wanted.items()):
            try:
                if not host.check_forwarding(needed):
                    _turn_on(needed)
                    log.info(f"Turned IPv{needed} forwarding on, for {reason}")
            except Refused as error:
                refusals.append(f"No traffic passes for {reason}, since IPv{needed} forwarding is off: {error}")
        if refusals:
            raise Refused(" ".join(refusals))

    async def is_intact(self, done: dict[int, str]) -> bool:
        return all(host.sysctl(host.FORWARDING[needed]) == "1" for needed in done)


def _turn_on(needed: int) -> None:
    if needed == 6 and any(host.ipv6_default_routes()):
        raise Refused(
            "turning it on would lose the default route, which comes from router advertisements."
            f" Set accept_ra to 2 on that interface, and then {host.FORWARDING[6]} to 1."
        )
    host.enable_forwarding(needed)
