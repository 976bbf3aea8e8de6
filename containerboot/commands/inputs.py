"""What `check` and `doctor` judge: the files that the settings name, and stand-ins for what only a tailnet can give."""

from containerboot.base import sysctls
from containerboot.base.addresses import host_prefix, parse_address
from containerboot.base.errors import Fatal
from containerboot.base.mounted import Condition, MountedFile, T
from containerboot.features.serve_rules.plan import as_config
from containerboot.forward.plan import FirewallInputs
from containerboot.forward.service_files import egress_file, ingress_file, pings_file
from containerboot.run.preflight import collect
from containerboot.serve.load import inline_serve, serve_file
from containerboot.serve.mistakes import likely_mistakes
from containerboot.serve.model import ServeConfig
from containerboot.settings import load as inputs
from containerboot.settings.kill_switch import ON_THE_HOST
from containerboot.settings.model import Settings
from containerboot.tailscale.config_file import load_config_file
from containerboot.tailscale.generations import NEWEST, Generation
from containerboot.tailscale.process import ask_capability_version
from containerboot.tailscale.tailnet import Dns, Node, Peer

# Addresses that are reserved for examples stand in for those that only the tailnet or DNS can give.
OWN = (parse_address("192.0.2.1"), parse_address("2001:db8::1"))
NAMED = (parse_address("192.0.2.2"), parse_address("2001:db8::2"))
OWN_SUBNETS = ("198.51.100.0/24",)
STAND_INS = (
    f"{' and '.join(OWN)} stand for this node's addresses, {' and '.join(NAMED)} for a name's, and {OWN_SUBNETS[0]}"
    " for the container's subnets."
)


class Inputs:
    def __init__(self, settings: Settings) -> None:
        self.problems: list[str] = []
        self.warnings: list[str] = []
        is_needless = settings.login.once or (not settings.kube_secret and inputs.may_have_saved_login(settings))
        (self.warnings if is_needless else self.problems).extend(inputs.credential_problems(settings))
        self.config_path = ""
        self.config = None
        if settings.config_dir:
            with collect(self.problems):
                file = load_config_file(settings.config_dir, self._generation())
                self.config_path = file.path
                self.config = file.loaded.value
        self.serve: ServeConfig | None = None
        if settings.serve_config_is_inline:
            with collect(self.problems):
                self.serve = inline_serve(settings).value
        elif settings.serve_config:
            self.serve = self._load(serve_file(settings))
        if self.serve:
            self.warnings += [f"TS_SERVE_CONFIG: {mistake}" for mistake in likely_mistakes(self.serve)]
        if settings.serve_rules:
            self.serve = as_config(settings.serve_rules)
        if self.config:
            self.problems += settings.config_file_problems(has_exit_node=self.config.has_exit_node)
        if self.serve and self.config and self.config.locked:
            setting = "TS_SERVE_CONFIG" if settings.serve_config else "CONTAINERBOOT_SERVE"
            self.problems.append(
                f'{setting} cannot be applied while {self.config_path} is locked. Add "Locked": false.'
            )
        self.ingress = self._load(ingress_file(settings)) if settings.ingress_path else None
        self.egress = self._load(egress_file(settings)) if settings.egress_dir else None
        if self.egress and (pings := pings_file(settings)).load().condition is Condition.BROKEN:
            self.problems.append(f"{pings.problem(pings.loaded.why)} Correct the file.")

    @property
    def config_routes(self) -> tuple[str, ...]:
        return self.config.routes if self.config else ()

    def _generation(self) -> Generation:
        try:
            answer = ask_capability_version()
            return Generation(answer())
        except Fatal:
            self.warnings.append(f"tailscale is not here, so its capability version is taken as {NEWEST}.")
            return Generation(NEWEST)

    def _load(self, file: MountedFile[T]) -> T | None:
        loaded = file.load()
        if loaded.condition is Condition.BROKEN:
            self.problems.append(f"{file.problem(loaded.why)} Correct that.")
        elif loaded.condition is Condition.ABSENT:
            self.warnings.append(f"{file.setting}: {file.path} configures nothing for now: {loaded.why}.")
        return loaded.value


def with_stand_ins(settings: Settings, mounted: Inputs) -> FirewallInputs:
    names = [service.target.fqdn for service in mounted.egress.good.values()] if mounted.egress else []
    prefixes = tuple(map(host_prefix, NAMED))
    peers = {number: Peer(number, name, prefixes) for number, name in enumerate([settings.target_fqdn, *names]) if name}
    backends = frozenset(NAMED) if settings.dest_dns_name else None
    targets = {word.host: frozenset(NAMED) for word in settings.udp_rules}
    return FirewallInputs(Node("", "", OWN), peers, Dns(), mounted.ingress, mounted.egress, backends, targets)


def network_problems(settings: Settings) -> list[str]:
    """Name the settings that do harm in the network that this command runs in."""
    is_asked_for = settings.kill_switch and settings.kill_switch.is_asked_for
    return [ON_THE_HOST] if is_asked_for and sysctls.is_hosts_network() else []
