"""Which appliers a mode has. Those that it lacks are never imported."""

from collections.abc import Coroutine
from typing import Any

from containerboot.base.converge import Applier, converge
from containerboot.forward.apply import FirewallApplier
from containerboot.run.stores import Runtime


def start_appliers(runtime: Runtime) -> list[Coroutine[Any, Any, object]]:
    settings = runtime.settings
    appliers: list[Applier[Any]] = [FirewallApplier(runtime)]
    jobs: list[Coroutine[Any, Any, object]] = []
    if settings.has_rules:
        from containerboot.forward.flows import FlowsApplier

        appliers.append(FlowsApplier(runtime))
    if runtime.prepared.firewall:
        from containerboot.forward.leftovers import remove_leftovers

        jobs.append(remove_leftovers(runtime))
    if runtime.writable_secret:
        from containerboot.kube.apply import SecretApplier

        appliers.append(SecretApplier(runtime))
    if settings.serve_config:
        from containerboot.serve.apply import ServeApplier

        appliers.append(ServeApplier(runtime))
    if settings.auto_advertise:
        from containerboot.serve.advertise import AdvertiseApplier

        appliers.append(AdvertiseApplier(runtime))
    if settings.config_dir:
        from containerboot.tailscale.config import ConfigApplier

        appliers.append(ConfigApplier(runtime))
    if settings.cert_share == "rw":
        from containerboot.serve.certificates import keep_certificates

        jobs.append(keep_certificates(runtime))
    return [*(converge(each, runtime.store, runtime.troubles, runtime.tallies[each.name]) for each in appliers), *jobs]
