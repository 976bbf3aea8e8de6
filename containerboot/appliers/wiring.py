"""Which appliers a mode has. Those that it lacks are never imported."""

from collections.abc import Coroutine
from typing import Any

from containerboot.appliers.firewall import FirewallApplier
from containerboot.reconcile import Applier, converge
from containerboot.runtime import Runtime


def start_appliers(runtime: Runtime) -> list[Coroutine[Any, Any, object]]:
    settings = runtime.settings
    appliers: list[Applier[Any]] = [FirewallApplier(runtime)]
    jobs: list[Coroutine[Any, Any, object]] = []
    if settings.has_rules:
        from containerboot.appliers.flows import FlowsApplier

        appliers.append(FlowsApplier(runtime))
    if runtime.prepared.firewall:
        from containerboot.appliers.leftovers import remove_leftovers

        jobs.append(remove_leftovers(runtime))
    if runtime.writable_secret:
        from containerboot.appliers.secret import SecretApplier

        appliers.append(SecretApplier(runtime))
    if settings.serve_config:
        from containerboot.appliers.serve import ServeApplier

        appliers.append(ServeApplier(runtime))
    if settings.auto_advertise:
        from containerboot.appliers.advertise import AdvertiseApplier

        appliers.append(AdvertiseApplier(runtime))
    if settings.config_dir:
        from containerboot.appliers.config import ConfigApplier

        appliers.append(ConfigApplier(runtime))
    if settings.cert_share == "rw":
        from containerboot.appliers.certificates import keep_certificates

        jobs.append(keep_certificates(runtime))
    return [*(converge(each, runtime.store, runtime.troubles, runtime.tallies[each.name]) for each in appliers), *jobs]
