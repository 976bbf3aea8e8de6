"""`containerbootctl check`: the real parsers and planners, run on a stand-in tailnet."""

import os
import shlex

import msgspec
from msgspec import Struct

from containerboot.base import log
from containerboot.base.addresses import FAMILIES
from containerboot.base.errors import Fatal
from containerboot.base.sysctls import FORWARDING
from containerboot.commands.inputs import OWN_SUBNETS, STAND_INS, Inputs, with_stand_ins
from containerboot.commands.output import BAD, DOUBTFUL, GOOD, print_extras, print_json, print_row, print_rows
from containerboot.features.kill_switch.group import free_group
from containerboot.features.kill_switch.plan import KillSwitchRules, guard_rules
from containerboot.forward.families import forwarding_needs
from containerboot.forward.plan import plan_firewall
from containerboot.forward.syntax import IPTABLES, NFTABLES, iptables_listing, nft_script
from containerboot.settings import load as inputs
from containerboot.settings.flags import daemon_flag_mistakes
from containerboot.settings.model import Settings, describe_extras, describe_mode, describe_state
from containerboot.tailscale.argv import cli_argv, daemon_argv, plan_prefs
from containerboot.tailscale.resolv_conf import NO_MAGIC_DNS_IN_USERSPACE, accepts_dns


class Verdict(Struct):
    ok: bool = False
    problems: list[str] = []
    warnings: list[str] = []
    mode: str = ""
    state: str = ""
    commands: list[list[str]] = []
    sysctls: list[str] = []
    rules: list[str] = []
    serve: object = None
    extras: dict[str, str] = {}


def run(*, as_json: bool) -> int:
    verdict = Verdict()
    try:
        _examine(inputs.load_settings(os.environ, for_login=True), verdict)
    except Fatal as error:
        verdict.problems += error.args
    verdict.ok = not verdict.problems
    verdict.problems = [*map(log.clean, verdict.problems)]
    verdict.warnings = [*map(log.clean, verdict.warnings)]
    verdict.commands = [[*map(log.clean, argv)] for argv in verdict.commands]
    verdict.mode = log.clean(verdict.mode)
    verdict.state = log.clean(verdict.state)
    if as_json:
        print_json(verdict)
    else:
        _print(verdict)
    return 0 if verdict.ok else 1


def _examine(settings: Settings, verdict: Verdict) -> None:
    mounted = Inputs(settings)
    if settings.config_dir:
        settings = settings.for_config_file(has_exit_node=bool(mounted.config and mounted.config.has_exit_node))
    verdict.problems += mounted.problems
    verdict.warnings += [*settings.warnings, *mounted.warnings, *daemon_flag_mistakes(settings.daemon_args)]
    verdict.mode = describe_mode(settings)
    verdict.state = describe_state(settings)
    verdict.commands = [daemon_argv(settings, mounted.config_path), *_login_commands(settings)]
    verdict.sysctls = [f"{FORWARDING[each]}=1" for each in sorted(forwarding_needs(settings, mounted.config_routes))]
    verdict.serve = mounted.serve and msgspec.json.decode(log.without_passwords(mounted.serve.encode().decode()))
    plan = plan_firewall(settings, set(FAMILIES), with_stand_ins(settings, mounted))
    if plan:
        verdict.problems += plan.problems.values()
    if settings.has_rules and plan:
        verdict.rules = nft_script(plan.rules) if settings.firewall_mode == "nftables" else iptables_listing(plan.rules)
    verdict.extras = {name: log.clean(text) for name, text in describe_extras(settings).items()}
    verdict.rules += _kill_switch_listing(settings)
    if settings.userspace and accepts_dns(settings, mounted.config):
        verdict.warnings.append(NO_MAGIC_DNS_IN_USERSPACE)


def _kill_switch_listing(settings: Settings) -> list[str]:
    if not settings.kill_switch:
        return []
    allows_lan = settings.kill_switch.is_asked_for or settings.login.flags.get("exit-node-allow-lan-access") == "true"
    subnets = OWN_SUBNETS if allows_lan else ()
    bypass = settings.bypass
    rules = KillSwitchRules(settings.tunnel, subnets, bypass.ranges, free_group(settings), dns_servers=bypass.hosts)
    return guard_rules(rules).listing(NFTABLES if settings.firewall_mode == NFTABLES else IPTABLES)


def _login_commands(settings: Settings) -> list[list[str]]:
    if settings.config_dir:
        return []
    plan = plan_prefs(settings.login, {})
    secrets = {
        flag: credential.reference or f"file:<{credential.source}>"
        for flag, credential in settings.login.credentials.items()
    }
    return [cli_argv(settings.socket, "up", {**plan.up, **secrets}), cli_argv(settings.socket, "set", plan.set)]


def _print(verdict: Verdict) -> None:
    if verdict.mode:
        print_row("Mode", verdict.mode)
        print_row("State", verdict.state)
    for label, argv in zip(("Daemon", "First login", "Later starts"), verdict.commands, strict=False):
        print_row(label, shlex.join(argv))
    print_extras(verdict.extras)
    if "serve" in verdict.extras and verdict.serve:
        print_rows("Serve config", msgspec.json.format(msgspec.json.encode(verdict.serve)).decode().splitlines())
    print_rows("Sysctls", verdict.sysctls)
    print_rows("Rules", verdict.rules and [*verdict.rules, f"({STAND_INS})"])
    for warning in verdict.warnings:
        print_row("Warning", warning, DOUBTFUL)
    for problem in verdict.problems:
        print_row("Problem", problem, BAD)
    if verdict.ok:
        print_row("Result", "the settings are valid", GOOD)
