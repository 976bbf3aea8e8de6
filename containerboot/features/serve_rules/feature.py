"""Keeping CONTAINERBOOT_SERVE in force. This also runs without the setting, to undo what an earlier start has set."""

from collections.abc import Iterator

from containerboot.base import log
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Lack, Source, Topic
from containerboot.features import Feature
from containerboot.features.advertising.feature import Advertising
from containerboot.features.context import Context, DaemonRun
from containerboot.features.serve_record import ServeRecord
from containerboot.features.serve_rules.apply import ServeRulesApplier
from containerboot.serve.apply import ServeTarget
from containerboot.settings.serve_rules import SETTING


class ServeRules(Feature):
    def __init__(self, context: Context, record: ServeRecord, advertising: Advertising) -> None:
        self._context = context
        self._record = record
        self._advertising = advertising
        self._has_leftovers = not context.settings.serves  # Until that is known. Other nodes await their own config.
        rules = context.settings.serve_rules
        self.certificate_labels = {rule.service.removeprefix("svc:") for rule in rules if rule.needs_certificate}
        if rule := next((rule for rule in rules if rule.kind == "http" and not rule.service), None):
            log.warning(
                f"{SETTING} has {rule}, which tailscaled serves only to requests for this node's tailnet name. To"
                f" answer at its address or under another name too, forward the port: tcp:{rule.port}=HOST:PORT."
            )

    def lacks(self, run: DaemonRun) -> Iterator[Lack]:
        if self._has_leftovers:
            yield Lack(Topic.SERVE, "what earlier settings served is not known to have ended yet")

    async def write(self, target: ServeTarget) -> None:
        """Keep the rules in force. With no rules, remove what an earlier start has recorded, and return."""
        applier = ServeRulesApplier(target, self._context.settings, self._record, self._advertising)
        if self._context.settings.serve_rules:
            await self._context.keep(applier, target.troubles)
        if await applier.to_undo():
            await first_to_end(self._context.keep(applier, target.troubles), applier.has_applied.wait())
            target.troubles.set(Source(applier.topic), "")
        self._has_leftovers = False
