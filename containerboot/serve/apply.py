"""tailscaled's serve config. Others write it too, so we write when our plan changes and never to undo theirs."""

from containerboot.base import log
from containerboot.base.converge import Applier
from containerboot.base.errors import Refused
from containerboot.run.snapshot import ServePlan, Snapshot
from containerboot.run.stores import Runtime
from containerboot.serve.model import ServeConfig
from containerboot.serve.plan import plan_serve, stepping_stone


class ServeApplier(Applier[ServePlan]):
    name = "serve"
    failure = "The serve config is not applied yet"
    longest_retry_seconds = 10

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def plan(self, snapshot: Snapshot) -> ServePlan | None:
        return plan_serve(snapshot)

    async def apply(self, wanted: ServePlan, done: ServePlan | None) -> None:
        runtime = self._runtime
        try:
            await self._put_in_force(wanted)
        except Refused as error:
            if runtime.accepted_serve and runtime.store.snapshot.serve is None:  # A new life of the daemon.
                await self._put_in_force(runtime.accepted_serve)
            fix = 'Set "Locked": false in the config file' if "locked" in str(error) else "Correct it"
            raise Refused(f"tailscaled refused TS_SERVE_CONFIG: {error}. {fix}; the last good one stays.") from None

    async def _put_in_force(self, plan: ServePlan) -> None:
        if plan.config is not None:
            await self._replace(plan.config)
            if plan.config.document:
                log.info("Serve config applied")
        self._runtime.accepted_serve = plan
        self._runtime.troubles.set("https", plan.declined)
        self._runtime.store.update(serve=plan)

    async def _replace(self, config: ServeConfig) -> None:
        """In one step where tailscaled allows it: an advertised Service must never meet an empty config."""
        api = self._runtime.api
        try:
            await api.set_serve_config(config)
        except Refused:
            stored = await api.serve_config()
            stone = stepping_stone(stored, config)
            if stone is None:
                raise
            await api.set_serve_config(stone)
            try:
                await api.set_serve_config(config)
            except Refused:
                await api.set_serve_config(stored)
                raise
