"""What the node serves: writing the serve config from whichever source it has."""

from collections.abc import Awaitable, Callable, Iterator, Sequence

from containerboot.base.facts import Fact
from containerboot.base.tasks import Job
from containerboot.base.troubles import Lack, Topic
from containerboot.features import Feature
from containerboot.features.context import Context, DaemonRun
from containerboot.serve.apply import ServeApplier, ServeTarget
from containerboot.serve.plan import ServePlan

# It keeps one source of serve config in force, and returns once that source has nothing more to write.
ServeWriter = Callable[[ServeTarget], Awaitable[None]]


class Serving(Feature):
    def __init__(self, context: Context, writers: Sequence[ServeWriter]) -> None:
        self._context = context
        self._writers = writers
        self._accepted: Fact[ServePlan | None] = Fact(None)

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        context = self._context
        target = ServeTarget(
            api=context.api,
            bus=run.bus,
            troubles=run.troubles,
            accepted=self._accepted,
            receipt=run.served,
            stored_bytes=run.serve_bytes,
            loaded_config=run.loaded_config,
            closed_ports=context.settings.closed_ports,
        )
        yield self._write_in_turn(target)

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if self._context.settings.serves and not (run.served.value and run.served.value.was_applied):
            yield Lack(Topic.SERVE, "the serve config is not applied yet")

    async def _write_in_turn(self, target: ServeTarget) -> None:
        for write in self._writers:
            await write(target)
        if self._context.settings.auto_advertise:  # The Services that a person has stored are advertised too.
            await self._context.keep(ServeApplier(target), target.troubles)
