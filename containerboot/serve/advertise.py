"""Advertising the Services that the serve config names."""

from containerboot.base.converge import Applier
from containerboot.base.errors import Refused
from containerboot.run.snapshot import Snapshot
from containerboot.run.stores import Runtime
from containerboot.serve.plan import plan_advertised

# With no TS_SERVE_CONFIG, the config in force is the one that a person stored with the CLI.
AS_STORED = "as stored"


class AdvertiseApplier(Applier[frozenset[str] | str]):
    name = "advertise"
    failure = "Services are not advertised yet"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def plan(self, snapshot: Snapshot) -> frozenset[str] | str | None:
        if snapshot.node is None:
            return None
        # A broken file leaves the stored config in force too, and shutdown withdrew its Services.
        if snapshot.serve is None and snapshot.serve_file is None and not snapshot.serve_file_is_blank:
            return AS_STORED
        return plan_advertised(snapshot)

    async def apply(self, wanted: frozenset[str] | str, done: frozenset[str] | str | None) -> None:
        api = self._runtime.api
        services = frozenset((await api.serve_config()).services) if isinstance(wanted, str) else wanted
        if services and services != (await api.prefs()).advertised:
            try:
                await api.set_pref("AdvertiseServices", sorted(services))
            except Refused as error:
                raise Refused(
                    f"Services cannot be advertised: {error}. Correct their names, or set"
                    " TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT=false."
                ) from None
