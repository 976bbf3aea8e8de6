"""How soon a change is in force under a real kubelet and operator, and what failover writes there."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.bench.under_a_kubelet import IMAGES, log_of
from tests.engines import registry, workloads
from tests.engines.kubelet import Kubernetes, lab_for_a_node, until
from tests.lab.acme import CertificateAuthority
from tests.lab.cluster import Namespace, Secret
from tests.lab.group import ManySites, stored_services, versions_of
from tests.support.adoption import kustomize_operator

CHANGES = 5
PERIOD_SECONDS = 75  # A kubelet passes over a Pod's volumes every 60 to 90 s.
OFFSETS = [PERIOD_SECONDS * (number + 0.5) / CHANGES for number in range(CHANGES)]
SETTLE_SECONDS = 10
SITES, HALF_DEAD, REPLICAS = 20, 3, 3


class Changes:
    """Each class is named for whose image it has, and so is the first part of every other name."""

    def __init__(self, lab):
        self.lab, self.ca = lab, lab.own(CertificateAuthority(lab))
        self.kubernetes = kubernetes = Kubernetes(lab, self.ca)
        self.client = lab.node()
        lab.control.call("dns", {"CertDomains": [workloads.PLAIN_DOMAIN]})
        kubernetes.install_operator()
        kubernetes.apply(workloads.web_pod(), workloads.service("web"))
        for name in ("even", "odd"):
            kubernetes.apply(*workloads.service_for_a_host(name, lab.backend(name)))
        for who, image in IMAGES.items():
            kubernetes.apply(workloads.class_of(who, image))
            for kind in ("ingress", "egress"):
                self._add_group(f"{who}-{kind}", kind, proxyClass=who)
            workloads.edit_plain_ingress(kubernetes, self.ca, self.client, f"{who}-site", "odd")
            workloads.edit_connector(kubernetes, f"{who}-router", "10.9.0.0/24")
            for number in range(CHANGES):
                lab.node(f"{who}-db-{number}")
        time.sleep(SETTLE_SECONDS)

    def _add_group(self, name, kind, **spec):
        self.kubernetes.apply(workloads.proxy_group(name, kind, 1, **spec))
        until(lambda: "Startup complete" in log_of(self.kubernetes, name))

    def _edits(self, who, edit):
        """Go's edit ends just after a pass, so its next waits for a share of the period. Ours end at any time."""
        seconds = []
        for number, offset in enumerate(OFFSETS):
            time.sleep(offset if who == "go" else PERIOD_SECONDS / CHANGES)
            seconds.append(edit(number))
        return seconds

    def _additions(self, add):
        def at_its_time(number):
            time.sleep(OFFSETS[number])
            return add(number)

        with ThreadPoolExecutor(CHANGES) as pool:
            return list(pool.map(at_its_time, range(CHANGES)))

    def edited_ingress(self, who):
        def edit(number):
            backend = "odd" if number % 2 else "even"
            return workloads.edit_plain_ingress(self.kubernetes, self.ca, self.client, f"{who}-site", backend)

        return self._edits(who, edit)

    def edited_connector(self, who):
        return self._edits(who, lambda n: workloads.edit_connector(self.kubernetes, f"{who}-router", f"10.8.{n}.0/24"))

    def new_ingress(self, who):
        parts = self.kubernetes, self.ca, self.client
        return self._additions(lambda n: workloads.publish_ingress(*parts, f"{who}-new-{n}", f"{who}-ingress"))

    def new_egress(self, who, group=None):
        group = group or f"{who}-egress"
        return self._additions(lambda n: workloads.publish_egress(self.kubernetes, f"{who}-db-{n}", group))

    def install_the_component(self):
        """The groups that follow name no class, so the component alone gives them our image."""
        kubernetes = self.kubernetes
        kustomize_operator(kubernetes.machine.directory / "operator", kubernetes.operator_documents(), registry.OURS)
        kubernetes.shell("kubectl kustomize operator | kubectl apply --server-side -f -")
        kubernetes.kubectl("rollout", "status", "--namespace=tailscale", "deployment/operator")
        for kind in ("ingress", "egress"):
            self._add_group(f"component-{kind}", kind)
        time.sleep(SETTLE_SECONDS)

    def writes_with_half_dead_backends(self):
        """{who: the writes of each replica's state Secret in a minute}"""
        kubernetes, sites = self.kubernetes, ManySites(self.lab, SITES)
        for number, port in enumerate(sites.ports.values()):
            kubernetes.apply(*workloads.service_for_a_host(f"web-{number}", sites.backend, port))
        secrets = {who: self._group_with_every_site(who) for who in IMAGES}
        time.sleep(3 * SETTLE_SECONDS)
        with versions_of([*secrets["ours"], *secrets["go"]]) as versions:
            sites.make_half_dead(HALF_DEAD)
            time.sleep(60)
        assert all(len(stored_services(secret)) == SITES for secret in secrets["ours"])
        counts = list(map(len, versions))
        return {"ours": counts[:REPLICAS], "go": counts[REPLICAS:]}

    def _group_with_every_site(self, who):
        kubernetes, group = self.kubernetes, f"{who}-many"
        kubernetes.apply(workloads.class_of(group, IMAGES[who], {"CONTAINERBOOT_FAILOVER": "true"}))
        kubernetes.apply(workloads.proxy_group(group, "ingress", REPLICAS, proxyClass=group))
        kubernetes.apply(*(workloads.https_ingress(f"{group}-site-{n}", group, f"web-{n}") for n in range(SITES)))
        secrets = [Secret(Namespace(kubernetes.cluster, "tailscale"), f"{group}-{n}") for n in range(REPLICAS)]

        def advertises_all(secret):
            workloads.hurry_volumes(kubernetes, secret.name)
            return len(stored_services(secret)) == SITES

        until(lambda: all(list(map(advertises_all, secrets))), 600)
        names = stored_services(secrets[0])
        services = {name: [workloads.service_address(self.lab, name.removeprefix("svc:"))] for name in names}
        for secret in secrets:
            self.lab.control.approve_routes(self.lab.control.device(secret.name), services=services, standby=services)
        return secrets


def measure():
    """{measure: {who: [samples]}}"""
    with lab_for_a_node() as lab, ThreadPoolExecutor(8) as pool:  # The threads only wait.
        changes = Changes(lab)
        waiting = {
            each.__name__: {who: pool.submit(each, who) for who in IMAGES}
            for each in (changes.edited_ingress, changes.edited_connector, changes.new_ingress)
        }
        go_egress = changes.new_egress("go")
        samples = {name: {who: each.result() for who, each in row.items()} for name, row in waiting.items()}
        changes.install_the_component()
        egress = pool.submit(changes.new_egress, "ours", "component-egress")
        time.sleep(PERIOD_SECONDS / CHANGES / 2)  # So that the two take turns.
        samples["component_ingress"] = {"ours": changes.new_ingress("component"), "go": samples["new_ingress"]["go"]}
        samples["component_egress"] = {"ours": egress.result(), "go": go_egress}
        return samples | {"writes": changes.writes_with_half_dead_backends()}
