"""The files that the settings name, read once, for `check` and `doctor`."""

from collections.abc import Callable
from typing import TypeVar

from containerboot.base import files
from containerboot.base.errors import Fatal, Refused
from containerboot.forward.services import parse_egress, parse_ingress
from containerboot.run.inputs import choose_daemon_config, inline_serve_config, read_daemon_config
from containerboot.run.preflight import collect
from containerboot.run.snapshot import Snapshot
from containerboot.serve.mistakes import likely_mistakes
from containerboot.serve.model import parse_serve
from containerboot.settings import load as inputs
from containerboot.settings.model import Settings
from containerboot.tailscale import process as daemon
from containerboot.tailscale.generations import NEWEST

T = TypeVar("T")


class Mounted:
    def __init__(self, settings: Settings) -> None:
        self.problems: list[str] = []
        self.warnings: list[str] = []
        (self.warnings if settings.login.once else self.problems).extend(inputs.credential_problems(settings))
        self.config_path = ""
        config = None
        if settings.config_dir:
            with collect(self.problems):
                self.config_path = choose_daemon_config(settings, self._capability())
                config = read_daemon_config(self.config_path)
        serve = None
        if settings.serve_config_is_inline:
            with collect(self.problems):
                serve = inline_serve_config(settings)
        else:
            serve = self._read("TS_SERVE_CONFIG", settings.serve_config, parse_serve)
        if serve:
            self.warnings += [f"TS_SERVE_CONFIG: {mistake}" for mistake in likely_mistakes(serve)]
        if serve and config and config.locked:
            self.problems.append(
                f'TS_SERVE_CONFIG cannot be applied while {self.config_path} is locked. Add "Locked": false.'
            )
        self.snapshot = Snapshot(
            daemon_config=config,
            serve_file=serve,
            ingress=self._read("TS_INGRESS_PROXIES_CONFIG_PATH", settings.ingress_path, parse_ingress),
            egress=self._read("TS_EGRESS_PROXIES_CONFIG_PATH", settings.egress_path, parse_egress),
        )

    def _capability(self) -> int:
        try:
            return daemon.capability_version()
        except Fatal:
            self.warnings.append(f"tailscale is not here, so its capability version is taken as {NEWEST}.")
            return NEWEST

    def _read(self, setting: str, path: str, parse: Callable[[bytes], T]) -> T | None:
        if not path:
            return None
        try:
            raw = files.read_file(path)
            if not raw:
                why = files.why_absent(path) if raw is None else "it is empty"
                self.warnings.append(f"{setting}: {path} configures nothing for now: {why}.")
            return parse(raw or b"")
        except Refused as error:
            self.problems.append(f"{setting}: {path} cannot be used: {error}. Correct the file.")
            return None
