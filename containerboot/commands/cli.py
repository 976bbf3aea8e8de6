"""The command line. Each command imports its own code, so `health` stays quick."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from containerboot import __commit__, __version__

if TYPE_CHECKING:
    from containerboot.forward.legacy_counters import ChainCounts

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
kubeconfig = click.option("--kubeconfig", metavar="FILE", help="As in kubectl.")
context = click.option("--context", help="As in kubectl.")


def _seconds(context: click.Context, option: click.Parameter, text: str | None) -> float:
    from containerboot.settings.values import parse_seconds

    try:
        return parse_seconds(text) if text else 0
    except ValueError as error:
        raise click.BadParameter(f"{text!r} {error}.", param_hint="--wait") from None


wait = partial(click.option, "--wait", "wait_seconds", metavar="DURATION", callback=_seconds)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    f"{__version__} (commit {__commit__})" if __commit__ else __version__, message="%(prog)s %(version)s"
)
def cli() -> None:
    """The commands of containerboot, an entrypoint for Tailscale container images.

    `containerboot` with no arguments starts tailscaled, logs in, and keeps forwarding, serve config and the state
    Secret in step with its TS_* variables. Given any other program, such as `sh -c ...`, it runs that.
    `containerbootctl` has only these commands, and never starts anything.
    """


@cli.command()
@as_json
@click.option(
    "--proxyclass", metavar="FILE", help="Validate this ProxyClass's variables instead, for each kind of Pod."
)
def check(as_json: bool, proxyclass: str | None) -> None:
    """Validate settings and files, and show what would follow.

    It changes nothing, and needs no root, tailscaled or cluster. Exit 0 if all is valid, 1 if not.
    """
    if proxyclass:
        from containerboot.commands import proxy_class

        sys.exit(proxy_class.run(proxyclass, as_json=as_json))
    from containerboot.commands import check

    sys.exit(check.run(as_json=as_json))


@cli.command()
@as_json
@click.option("--all", "everything", is_flag=True, help="Do not shorten long lists.")
@click.pass_obj
def status(legacy_counts: "ChainCounts", as_json: bool, everything: bool) -> None:
    """Show what the running entrypoint is doing.

    Exit 0 if it is ready, 1 if something is waiting, 3 if it is not running.
    """
    from containerboot.commands import status

    sys.exit(status.run(as_json=as_json, everything=everything, legacy_counts=legacy_counts))


@cli.command()
@as_json
def doctor(as_json: bool) -> None:
    """Test what this mode needs, and say how to fix it.

    Exit 0 if no test fails, 1 if one does.
    """
    from containerboot.base.imports import UNUSED_EXTRAS, as_if_missing

    with as_if_missing(*UNUSED_EXTRAS):
        from containerboot.commands import doctor

    sys.exit(doctor.run(as_json=as_json))


@cli.command()
@as_json
@click.option("--ready", is_flag=True, help="Ask what /readyz asks, not what /healthz does.")
@wait(help="Wait this long for a yes, such as 60s, unless the entrypoint fails.")
def health(as_json: bool, ready: bool, wait_seconds: float) -> None:
    """Say whether the node is healthy, for a HEALTHCHECK.

    It needs no port. Exit 0 if healthy, 1 if not.
    """
    from containerboot.commands import health

    sys.exit(health.run(as_json=as_json, ready=ready, wait_seconds=wait_seconds))


@cli.command()
@as_json
@kubeconfig
@context
@click.option("-n", "--namespace", help="The operator's. As in kubectl, the default is the context's.")
@click.option("-A", "--all-namespaces", "everywhere", is_flag=True, help="Look in every namespace.")
@click.option("--sites", is_flag=True, help="List each site and forward instead, with what `why` says of it.")
@click.option("--since", metavar="FILE", help="Compare with what --json printed earlier.")
@wait(help="Wait this long, such as 5m, for a rollout to settle with nothing worse.")
def fleet(**options: Any) -> None:
    """List the operator's proxies, from a workstation.

    It only reads. Exit 0; with --since, 1 if a device changed its name or ID, or a proxy is gone or no
    longer well; 3 if there is no cluster, no permission or no proxy.
    """
    from containerboot.commands import fleet

    sys.exit(fleet.run(**options))


@cli.command()
@click.argument("name")
@as_json
@kubeconfig
@context
@click.option("-n", "--namespace", help="Look for NAME only here. The default is every namespace.")
@click.option(
    "--operator-namespace", help="Where the proxies run. The default is to look in all, or else in tailscale."
)
def why(name: str, **options: Any) -> None:
    """Say why a site is down, from a workstation.

    NAME is a host name, a URL, svc:NAME, or NAMESPACE/NAME of an Ingress or a Service. It only reads. Exit 0 if no link
    is broken, 1 if one is, 3 if there is no cluster, no permission or no such site.
    """
    from containerboot.commands import why

    sys.exit(why.run(name, **options))
