"""Which families the kernel must forward."""

from containerboot.base.addresses import family
from containerboot.settings.model import Settings


def forwarding_needs(settings: Settings) -> dict[int, str]:
    """Each family that must be forwarded from the start, with the setting that needs it."""
    if settings.userspace:
        return {}
    needs = {family(route): f"the route {route}" for route in settings.login.routes}
    if settings.target_fqdn:
        needs[4] = "TS_TAILNET_TARGET_FQDN"
    for name, address in (("TS_TAILNET_TARGET_IP", settings.target_ip), ("TS_DEST_IP", settings.dest_ip)):
        if address:
            needs[family(address)] = f"{name}={address}"
    return needs
