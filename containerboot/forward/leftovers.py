"""Rules that an earlier run of ours left in this network, in another mode or in the other backend."""

from typing import NoReturn

from containerboot.base import log
from containerboot.base.errors import Transient
from containerboot.base.tasks import forever
from containerboot.run.stores import Runtime


async def remove_leftovers(runtime: Runtime) -> NoReturn:
    firewall = runtime.prepared.firewall
    assert firewall
    await runtime.store.until(lambda snapshot: snapshot.firewall)  # Traffic may need them until then.
    for backend in [firewall.other] if runtime.settings.has_rules else [firewall.backend, firewall.other]:
        try:
            if await runtime.kernel.run(backend.remove, runtime.settings.tunnel):
                log.info(f"Removed the {backend.name} rules of an earlier run")
        except Transient as error:
            log.debug(f"No {backend.name} rules to remove: {error}")
    await forever()
