"""Logging in, and applying the environment's prefs, when there is no config file."""

import os
from collections.abc import Mapping
from typing import NoReturn

import msgspec

from containerboot.base import files, log
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal, Refused
from containerboot.kube.plan import FLAGS_RECORD
from containerboot.run.snapshot import Snapshot
from containerboot.run.stores import Runtime
from containerboot.settings import load as inputs
from containerboot.settings.login import as_credential
from containerboot.settings.model import Settings
from containerboot.settings.values import Hidden
from containerboot.tailscale.argv import PrefsPlan, cli_argv, plan_prefs
from containerboot.tailscale.cli import UnmentionedPrefs, run_cli
from containerboot.tailscale.tailnet import State, Tailnet

RECORD_FILE = "containerboot-flags.json"
_ONE_TIME_FLAGS = ("reset", "force-reauth")


def _settled(snapshot: Snapshot) -> Tailnet | None:
    """The tailnet, once the saved login has either worked or failed."""
    tailnet = snapshot.tailnet
    return tailnet if tailnet and (snapshot.node or _needs_up(tailnet)) else None


def _needs_up(tailnet: Tailnet) -> bool:
    return tailnet.state in (State.NeedsLogin, State.Stopped) or bool(tailnet.refusal)


class Authenticator:
    """Uses a saved login where there is one: `up` refuses when a flag was dropped, and wipes advertised Services."""

    def __init__(self, runtime: Runtime, stored: Mapping[str, bytes]) -> None:
        self._runtime = runtime
        self._settings = settings = runtime.settings
        self._credentials = dict(settings.login.credentials)
        if self.would_use_key_in(settings, stored):
            key = stored["authkey"].decode(errors="replace").strip()
            log.hide(key)
            source = f"authkey in Secret {settings.state_secret}"
            self._credentials["auth-key"] = as_credential(source, key)
        in_directory = settings.state_dir and not settings.kube_secret and not settings.state_is_in_memory
        self._record_path = os.path.join(settings.state_dir, RECORD_FILE) if in_directory else ""
        self._recorded = self._read_record(stored)

    @staticmethod
    def would_use_key_in(settings: Settings, stored: Mapping[str, bytes]) -> bool:
        login = settings.login
        return bool(stored.get("authkey")) and not (
            settings.config_dir or login.credentials or "client-id" in login.flags
        )

    async def log_in(self) -> None:
        runtime, login = self._runtime, self._settings.login
        plan = plan_prefs(login, self._recorded)
        tailnet = await runtime.store.until(lambda snapshot: snapshot.tailnet)
        status = await retry(runtime.troubles, "boot", "ask tailscaled for its status", runtime.api.status)
        may_insist = not (login.once or runtime.has_booted)
        insists = may_insist and any(login.flags.get(flag) == "true" for flag in _ONE_TIME_FLAGS)
        for change in plan.changes:
            log.info(f"Since the last start, {change}")
        if insists or not status.have_node_key or _needs_up(tailnet):
            await self._up(plan, first=not runtime.has_booted)
        elif not await self._resume(plan, tailnet):
            await self._up(plan, first=False)
        await runtime.store.until(lambda snapshot: snapshot.node)
        self._write_record(plan.record)

    async def stay_logged_in(self) -> NoReturn:
        store = self._runtime.store
        while True:
            await store.until(lambda snapshot: snapshot.tailnet and snapshot.tailnet.state is State.NeedsLogin)
            if self._settings.config_dir:
                raise Fatal(
                    "The node was logged out: its key expired, or the device was removed."
                    " Put a new AuthKey in the config file; the next start logs in with it."
                )
            log.warning("The node was logged out. Logging in again.")
            await self._up(plan_prefs(self._settings.login, {}), first=False)
            await store.until(lambda snapshot: snapshot.node)

    async def _resume(self, plan: PrefsPlan, tailnet: Tailnet) -> bool:
        """Carry on with the saved login. False if it turns out not to work."""
        log.info("Using the saved login")
        # An exit node's name can only be looked up once the node runs. Other prefs should be right before that.
        late = {"exit-node", "exit-node-allow-lan-access", "accept-risk"} if plan.set.get("exit-node") else set()
        await self._set({name: value for name, value in plan.set.items() if name not in late - {"accept-risk"}})
        if plan.tags is not None and set(plan.tags) != set(tailnet.prefs.advertise_tags or ()):
            await self._set_tags(plan.tags)
        if _needs_up(await self._runtime.store.until(_settled)):
            return False
        await self._set({name: value for name, value in plan.set.items() if name in late})
        self._explain_skipped(plan, tailnet)
        return True

    def _explain_skipped(self, plan: PrefsPlan, tailnet: Tailnet) -> None:
        if plan.skipped:
            log.info(f"Skipped, since they only matter at login: {' '.join(f'--{name}' for name in plan.skipped)}")
        wanted, saved = plan.up.get("login-server", "").rstrip("/"), tailnet.prefs.control_url.rstrip("/")
        if wanted and wanted != saved:
            log.warning(
                f"TS_EXTRA_ARGS has --login-server={wanted}, but the saved login is with {saved}, and stays so."
                " To move the node, add --force-reauth for one start, without TS_AUTH_ONCE."
            )

    async def _up(self, plan: PrefsPlan, *, first: bool) -> None:
        flags = {name: value for name, value in plan.up.items() if first or name not in _ONE_TIME_FLAGS}
        secrets = {}
        for flag, credential in self._credentials.items():
            if credential.reference:
                flags[flag] = credential.reference
            else:
                secrets[flag] = inputs.read_credential(credential)
        sources = " and ".join(credential.source for credential in self._credentials.values())
        log.info(f"Logging in with {sources}" if sources else "Logging in")
        try:
            try:
                await self._run("up", flags, secrets)
            except UnmentionedPrefs as error:
                by_hand = {name: value for name, value in error.flags.items() if name not in secrets}
                await self._run("up", by_hand | flags, secrets)
        except Refused as error:
            fix = f"Check that {sources} is valid, unused and not expired" if sources else "Check TS_AUTHKEY"
            raise Fatal(f"Login failed: {error}. {fix}, and check TS_EXTRA_ARGS.") from None
        await self._set(plan.after_up)

    async def _set(self, flags: Mapping[str, str]) -> None:
        try:
            if flags.keys() - {"accept-risk"}:
                await self._run("set", flags, {})
        except Refused as error:
            raise Fatal(f"`tailscale set` failed: {error}. Check TS_EXTRA_ARGS, TS_ROUTES and TS_HOSTNAME.") from None

    async def _set_tags(self, tags: tuple[str, ...]) -> None:
        runtime = self._runtime
        try:
            await retry(runtime.troubles, "boot", "set the tags", lambda: runtime.api.set_pref("AdvertiseTags", tags))
        except Refused as error:
            raise Fatal(f"--advertise-tags in TS_EXTRA_ARGS was refused: {error}. Correct the tags.") from None

    async def _run(self, command: str, flags: Mapping[str, str], secrets: Mapping[str, Hidden]) -> None:
        argv = cli_argv(self._settings, command, flags)
        log.debug(f"Running {' '.join(argv)}")
        await retry(
            self._runtime.troubles, "boot", f"run `tailscale {command}`", lambda: run_cli(argv, secrets, log.relay), 10
        )

    def _read_record(self, stored: Mapping[str, bytes]) -> dict[str, str]:
        try:
            raw = files.read_file(self._record_path) if self._record_path else stored.get(FLAGS_RECORD)
            return msgspec.json.decode(raw or b"{}", type=dict[str, str])
        except (Refused, msgspec.DecodeError, UnicodeDecodeError):
            log.warning("The record of the last start's flags is damaged, so flags dropped since then stay in force.")
            return {}

    def _write_record(self, record: Mapping[str, str]) -> None:
        encoded = msgspec.json.encode(record) if record else None
        self._runtime.store.update(flags_record=encoded)  # With a Secret, its applier writes it.
        if self._record_path and record != self._recorded:
            try:
                files.replace_file(self._record_path, encoded)
            except Refused as error:
                log.warning(f"{error}. A flag that is dropped later will stay in force.")
