"""The links from the proxy's Pod on. Each method of `ProxyLinks` that is named after a link judges that one."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial

from msgspec.structs import replace

from containerboot.base.addresses import join_host_port
from containerboot.base.troubles import Kind, Topic
from containerboot.commands import links
from containerboot.commands.cluster import Denied
from containerboot.commands.output import FAIL, OK, WARN, span
from containerboot.commands.sites.backends import backends_of
from containerboot.commands.sites.config import Wanted, entry_name
from containerboot.commands.sites.find import Role, Site
from containerboot.commands.sites.link import NOT_CHECKED, Link
from containerboot.commands.sites.replica import Replica
from containerboot.commands.sites.view import View
from containerboot.features.certificates.expiry import validity
from containerboot.features.visits.plan import FEWEST_FAILURES, SOME_SITE, THIS_NODE
from containerboot.kube import proxies
from containerboot.kube.objects import Secret
from containerboot.kube.summary import Finding
from containerboot.serve.advice import fix_for
from containerboot.serve.plan import NO_HTTPS
from containerboot.tailscale.failed_visits import GAVE_UP, Stage, parse_line
from containerboot.tailscale.notices import moment

PROXY = "proxy"
LOG_SECONDS = 60
_OF_ALL_SITES = ("", "store", "planning", THIS_NODE, SOME_SITE)
_STOP_A_SITE = (Kind.VISITS, Kind.BACKEND, Kind.SERVICE_APPROVAL, Kind.FUNNEL, Kind.EGRESS_TARGET)  # Of the notices.


class ProxyLinks:
    def __init__(self, site: Site, view: View) -> None:
        self._site = site
        self._view = view

    @cached_property
    def _replicas(self) -> list[Replica]:
        view = self._view
        pods = ((pod, proxies.entrypoint_of(pod)) for pod in view.pods_of(self._site))
        return [view.once(str(pod), partial(Replica, pod, container, view)) for pod, container in pods if container]

    @cached_property
    def running(self) -> list[Replica]:
        return [each for each in self._replicas if each.state == proxies.RUNNING]

    @cached_property
    def _wanted(self) -> Wanted:
        return Wanted(self._site, self.running[0], self._view)

    def is_public(self) -> bool:
        """Funnel counts from when it is asked for until it is no longer in force."""
        if self._site.group or self._site.role is not Role.SITE:
            return False
        with suppress(Denied):
            if any(each.serve_config.funnel for each in self.running):
                return True
        return self._site.annotation("funnel") == "true"

    def proxy(self) -> Iterator[Link]:
        site = self._site
        if not self._replicas:
            owner = f"ProxyGroup {site.group}" if site.group else str(site.source)
            fix = "Create that group, or read its status." if site.group else "Read the operator's log."
            yield Link(PROXY, FAIL, owner, f"{owner} has no proxy Pod. {self._operator_says() or fix}")
            return
        faults = {each: why for each in self._replicas if (why := self._why_down(each))}
        result = FAIL if len(faults) == len(self._replicas) else WARN
        yield from (Link(PROXY, result, str(replica), why) for replica, why in faults.items())
        well = [each for each in self._replicas if each not in faults]
        of_node = {each.reason: replica for replica in well for each in self._findings(replica, None) if each.reason}
        yield from (Link(PROXY, WARN, str(replica), f"{replica} says: {reason}") for reason, replica in of_node.items())
        if well and not of_node:
            program = f"containerboot {well[0].summary.version}" if well[0].is_ours else "Tailscale's entrypoint"
            others = f", with {len(well) - 1} more" if well[1:] else ""
            yield Link(PROXY, OK, str(well[0]), f"{well[0]} runs {program}{others}.")

    def _why_down(self, replica: Replica) -> str:
        if replica.state != proxies.RUNNING:
            words = proxies.last_words(replica.pod, replica.status) or self._last_line(replica)
            pod = replica.pod.metadata
            fix = f"Its last words: {words}" if words else f"Run `kubectl describe pod -n {pod.namespace} {pod.name}`."
            return f"{replica} does not run: its state is {replica.state}. {fix}"
        findings = sorted(replica.summary.findings or (), key=lambda each: each.effect == "unhealthy")
        said = [each.reason for each in findings if each.effect != "notice" and each.reason] or replica.summary.troubles
        if not proxies.is_in_service(replica.pod, replica.stored) or any(
            each.effect == "unhealthy" for each in findings
        ):
            return f"{replica} runs, but is not in service: {' '.join(map(_sentence, said[:2])) or 'read its log.'}"
        return ""

    def _last_line(self, replica: Replica) -> str:
        """Tailscale's entrypoint leaves no termination message."""
        if replica.status and replica.status.last_state and not self._view.is_for_all:
            with suppress(Denied):
                previous = "false" if "terminated" in replica.status.state else "true"
                lines = self._view.cluster.log(replica.pod, replica.container.name, previous=previous).splitlines()
                return next((line for line in reversed(lines) if line.startswith("boot: ")), "")[:500]
        return ""

    def config(self) -> Iterator[Link]:
        wanted = self._wanted
        if not wanted.is_written():
            kind = "egress" if self._site.role is Role.EGRESS else "ingress"
            is_of_other_type = self._site.group and kind not in self.running[0].container.variable("TS_INTERNAL_APP")
            fix = f"Name a ProxyGroup of the type {kind}." if is_of_other_type else "Read the operator's log."
            why = f"{wanted.place} lacks what {self._site.source} asks for. {self._operator_says() or fix}"
            yield Link(links.CONFIG, FAIL, wanted.place, why)
            return
        reported = list(self._reported(links.CONFIG))
        yield from reported
        behind = [each for each in self.running if not wanted.is_in_force_in(each)]
        if behind and not any(each.result == FAIL for each in reported):
            why = f"{behind[0]} does not have the config of {wanted.place} in force. A change can take two minutes."
            yield Link(links.CONFIG, self._result(behind), str(behind[0]), f"{why} After that, read the Pod's log.")
        elif not reported:
            yield Link(links.CONFIG, OK, wanted.place, f"What {wanted.place} wants is in force.")

    def target(self) -> Iterator[Link]:
        site = self._site
        if reported := list(self._reported(links.TARGET)):
            yield from reported
        elif site.group and not any(_addresses_in(each.forwarded.get(entry_name(site))) for each in self.running):
            fix = "Check its name, and that the tailnet's policy lets the proxy see it."
            yield Link(links.TARGET, FAIL, str(site.source), f"No replica has an address for {site.target}. {fix}")
        else:
            yield self._nothing_reported(links.TARGET, f"The tailnet has a route to {site.target}.")

    def certificate(self) -> Iterator[Link]:
        if reported := list(self._reported(links.CERTIFICATE)):
            yield from reported[:1]  # The other replicas only wait for the first.
            return
        site = self._site
        replica = self.running[0]
        namespace = replica.pod.metadata.namespace
        if not (domain := self._domain):
            yield Link(links.CERTIFICATE, NOT_CHECKED, "", "The site's whole name is not known yet.")
            return
        place = f"Secret {namespace}/{domain if site.group else replica.pod.metadata.name}"
        shared = self._view.get(Secret, namespace, domain) if site.group else None
        pem = shared.data.get("tls.crt") if shared else replica.stored.get(f"{domain}.crt")
        valid = validity(pem or b"")
        if valid and valid[1] > time.time():
            yield Link(links.CERTIFICATE, OK, place, f"{place} has one for {domain}, valid until {moment(valid[1])}.")
        elif site.group:
            has = f"a certificate that ended on {moment(valid[1])}" if valid else "no certificate"
            fix = f"Pod {namespace}/{site.group}-0 obtains it: if this lasts, read that Pod's log."
            yield Link(links.CERTIFICATE, FAIL, place, f"{place} has {has}. {fix}")
        elif domain == NO_HTTPS:
            why = "This tailnet issues no certificates. Enable HTTPS in its DNS settings."
            yield Link(links.CERTIFICATE, FAIL, str(site.source), why)
        else:
            why = f"{place} has no valid one for {domain} yet. tailscaled orders it at the next visit."
            yield Link(links.CERTIFICATE, NOT_CHECKED, place, why)

    @cached_property
    def _domain(self) -> str:
        if not self._site.group:
            return proxies.text_of(self.running[0].stored, "https_endpoint")
        hosts = self._wanted.serve_config.services.get(self._site.tailscale_service, {}).get("Web", {})
        return next((str(host).rpartition(":")[0] for host in hosts), "")

    def advertised(self) -> Iterator[Link]:
        name = self._site.tailscale_service
        silent = [each for each in self.running if name not in each.advertised]
        if reported := list(self._reported(links.ADVERTISED)):
            yield from reported
        if len(silent) == len(self.running):
            why = f"No replica advertises {name}. The operator asks for that once the links above hold: read its log."
            yield Link(links.ADVERTISED, FAIL, f"ProxyGroup {self._site.group}", why)
        elif not reported:
            count = f"{len(self.running) - len(silent)} of {len(self.running)} running replicas"
            yield Link(links.ADVERTISED, OK, f"ProxyGroup {self._site.group}", f"{name} is advertised by {count}.")

    def approved(self) -> Iterator[Link]:
        name = self._site.tailscale_service
        hosts = [each for each in self.running if not name or name in each.advertised]
        reported = list(self._reported(links.APPROVED))
        if reported:
            result = self._result([each for each in hosts if any(self._findings(each, links.APPROVED))], among=hosts)
            yield replace(reported[0], result=result)
        elif not hosts:
            yield Link(links.APPROVED, NOT_CHECKED, "", "The control server says so only of what is advertised.")
        else:
            yield self._nothing_reported(links.APPROVED, f"The control server allows {name or 'Funnel'} here.")

    def visits(self) -> Iterator[Link]:
        reported = sorted(
            self._reported(links.VISITS), key=lambda link: (link.result != FAIL, "Visits to" not in link.detail)
        )
        if not (reported or self._view.is_for_all or self._site.role is not Role.SITE):
            reported = [link for each in self.running if each.summary.findings is None for link in self._logged(each)]
        if reported:
            yield self._with_service(reported[0])
        else:
            yield self._nothing_reported(links.VISITS, "The proxy has seen no failing visits, and no dead backend.")

    def _logged(self, replica: Replica) -> Iterator[Link]:
        log = self._view.cluster.log(replica.pod, replica.container.name, sinceSeconds=LOG_SECONDS)
        own = {(each.service.spec.cluster_ip, each.port.port) for each in backends_of(self._site, self._view)}
        failed = [
            visit
            for visit in filter(None, map(parse_line, log.splitlines()))
            if visit.stage is not Stage.FILTER and visit.error != GAVE_UP
            if not self._site.group or (visit.host, visit.port) in own
        ]
        if len(failed) >= FEWEST_FAILURES:
            last = failed[-1]
            place = f" at {join_host_port(last.host, last.port)}" if last.port else ""
            what = f"{replica} has logged {len(failed):,} failed visits in the last minute{place}: {last.error}."
            yield Link(links.VISITS, FAIL, str(replica), f"{what} {fix_for(last.error, is_operators=True)}".rstrip())

    def _with_service(self, link: Link) -> Link:
        """The proxy knows only an address, and the owner knows the Service."""
        with suppress(Denied):
            backends = [] if self._site.role is Role.EGRESS else backends_of(self._site, self._view)
            addresses = re.findall(r"(?:[0-9.]+|\[[0-9a-f:]+\]):[0-9]+", link.detail)
            for service, port in (each for each in backends if each.address in addresses):
                where = f"That address is port {port.port} of {service}, whose targetPort is {port.target_port}."
                return replace(link, object=str(service), detail=f"{link.detail} {where}")
        return link

    def _findings(self, replica: Replica, link: str | None) -> Iterator[Finding]:
        """Yield what a Pod reports of this site for a link, or with None, of its node as a whole."""
        for each in replica.summary.findings or ():
            if self._link_of(each) == link and (link is None or self._is_own(each) or each.subject in _OF_ALL_SITES):
                yield each

    def _link_of(self, finding: Finding) -> str | None:
        is_of_plan = finding.topic == Topic.SERVICES or (finding.topic, finding.subject) == (Topic.FIREWALL, "plan")
        if is_of_plan:
            return links.TARGET if self._site.role is Role.EGRESS else links.CONFIG
        link = links.LINK_OF.get(finding.topic)
        return None if link == links.TARGET and self._site.role is not Role.EGRESS else link

    def _is_own(self, finding: Finding) -> bool:
        if not self._site.group:
            return True
        subject = finding.subject.removeprefix("ingress ").removeprefix("egress ")
        is_its_domain = self._site.role is Role.SITE and subject.startswith(f"{self._site.label}.")
        return is_its_domain or subject == entry_name(self._site)

    def _reported(self, link: str) -> Iterator[Link]:
        said = set()
        name = self._site.tailscale_service
        # What a replica that has left the Service to others finds of its visits stops none.
        hosts = [each for each in self.running if name in each.advertised] if link == links.VISITS else []
        for replica in sorted(self.running, key=lambda each: (each not in hosts, str(each))):
            for each in self._findings(replica, link):
                is_met = self._is_own(each) and (replica in hosts or not hosts)
                stops_it = is_met and (each.effect != "notice" or each.topic in _STOP_A_SITE)
                pod = replica.pod.metadata
                words = each.reason or (
                    f"it has a finding of the kind {each.topic}. For its words, run"
                    f" `kubectl exec -n {pod.namespace} {pod.name} -- containerbootctl status`."
                )
                if each.topic not in said:
                    said.add(each.topic)
                    detail = f"{replica} says: {_sentence(words)}{self._age(replica)}"
                    yield Link(link, FAIL if stops_it else WARN, str(replica), detail)

    def _nothing_reported(self, link: str, if_so: str) -> Link:
        """Silence means that all is well only from a Pod that would have spoken."""
        for each in self.running:
            why = ""
            if each.summary.findings is None:
                program = "an earlier containerboot" if each.is_ours else "Tailscale's entrypoint"
                why = f"{each} does not report that, since it runs {program}."
            elif each.summary.unlisted:
                why = f"{each} has more troubles and notices than it can report. Correct those that `fleet` shows."
            elif age := self._age(each):
                why = f"{each} has reported no fault.{age}"
            if why:
                return Link(link, NOT_CHECKED, str(each), why)
        return Link(link, OK, str(self.running[0]), if_so)

    def _age(self, replica: Replica) -> str:
        now = time.time()
        is_old = replica.summary.may_be_behind(now)
        return f" That was {span(now - replica.summary.written)} ago, and may have changed." if is_old else ""

    def _result(self, faulty: list[Replica], among: list[Replica] | None = None) -> str:
        return FAIL if len(faulty) >= len(among or self.running) else WARN

    def _operator_says(self) -> str:
        said = self._view.operators_word(self._site)
        return said and f"The operator says: {said}."


def _addresses_in(entry: object) -> object:
    return entry.get("tailnetTargetIPs") if isinstance(entry, dict) else None


def _sentence(text: str) -> str:
    return text if text.endswith(".") else f"{text}."
