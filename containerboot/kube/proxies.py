"""The operator's proxies, from its Pods and state Secrets. A Proxy holds no key material."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

from containerboot.kube.objects import Container, ContainerStatus, Metadata, Pod, Secret
from containerboot.kube.plan import EGRESS_STATUS
from containerboot.kube.summary import SUMMARY_KEY, Summary, parse_summary
from containerboot.tailscale.generations import RELEASES
from containerboot.tailscale.state import stored_prefs

POD_SELECTOR = "tailscale.com/managed=true"
SECRET_SELECTOR = f"{POD_SELECTOR},tailscale.com/secret-type notin (config,certs)"
RUNNING = "Running"
PARENT = "tailscale.com/parent-resource"
_KINDS = {
    "svc": "Service",
    "ingress": "Ingress",
    "connector": "Connector",
    "proxygroup": "ProxyGroup",
    "peerrelay": "PeerRelay",
}


class Proxy(Struct, frozen=True, kw_only=True):
    namespace: str
    name: str
    serves: str = ""  # The resource that it was made for.
    services: tuple[str, ...] = ()  # The Services and routes that it advertises, or its egress Services.
    image: str = ""
    image_digest: str = ""  # NAME@sha256:..., which still means this image after its tag has moved.
    tailscale_version: str = ""  # Under Tailscale's entrypoint only the release, such as 1.102.
    device_name: str = ""
    device_id: str = ""
    pod_state: str = ""
    pod_uid: str = ""
    restarts: int = 0
    well: bool
    version: str = ""  # Empty under Tailscale's entrypoint.
    commit: str = ""
    troubles: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    last_words: str = ""  # Why its container does not run, as the Pod's status has it.
    news_from: int = 0  # Unix time, if its troubles and notices may have changed since.


def list_proxies(pods: Sequence[Pod], secrets: Sequence[Secret]) -> list[Proxy]:
    """Pair each Pod with the state Secret of the same name. A Secret without a Pod is a proxy too."""
    states = {(each.metadata.namespace, each.metadata.name): each for each in secrets}
    proxies = []
    for pod in pods:
        secret = states.pop((pod.metadata.namespace, pod.metadata.name), None)
        # The operator's recorders and API server proxies run other programs.
        if container := entrypoint_of(pod):
            proxies.append(_with_pod(pod, container, secret.data if secret else {}))
    proxies += [_stored(each.metadata, each.data) for (_, name), each in states.items() if re.search(r"-\d+$", name)]
    return sorted(proxies, key=lambda proxy: (proxy.namespace, proxy.name))


def entrypoint_of(pod: Pod) -> Container | None:
    with_state = (
        each for each in pod.spec.containers if any(variable.name == "TS_KUBE_SECRET" for variable in each.env)
    )
    return next(with_state, None)


def status_of(pod: Pod, container: Container) -> ContainerStatus | None:
    return next((each for each in pod.status.container_statuses if each.name == container.name), None)


def is_in_service(pod: Pod, stored: Mapping[str, bytes]) -> bool:
    return bool(stored.get("device_fqdn")) and text_of(stored, "pod_uid") in ("", pod.metadata.uid)


def _stored(metadata: Metadata, stored: Mapping[str, bytes]) -> Proxy:
    labels = metadata.labels
    kind = labels.get(f"{PARENT}-type", "")
    parent = (labels.get(f"{PARENT}-ns"), labels.get(PARENT))
    return Proxy(
        namespace=metadata.namespace,
        name=metadata.name,
        serves=f"{_KINDS.get(kind, kind)} {'/'.join(filter(None, parent))}".strip(),
        services=tuple(_services(stored)),
        device_name=text_of(stored, "device_fqdn").rstrip("."),
        device_id=text_of(stored, "device_id"),
        pod_state="NoPod",
        well=False,
    )


def _with_pod(pod: Pod, container: Container, stored: Mapping[str, bytes]) -> Proxy:
    status = status_of(pod, container)
    state = pod_state(pod, status)
    summary = summary_of(pod.metadata, stored)
    if state == RUNNING and not is_in_service(pod, stored):
        state = "NotInService"
    return msgspec.structs.replace(
        _stored(pod.metadata, stored),
        image=container.image,
        image_digest=status.image_id.rpartition("://")[2] if status else "",
        tailscale_version=summary.tailscale_version or _release(stored),
        pod_state=state,
        pod_uid=pod.metadata.uid,
        restarts=status.restart_count if status else 0,
        well=state == RUNNING and not summary.troubles,
        version=summary.version,
        commit=summary.commit,
        troubles=summary.troubles,
        notices=summary.notices,
        last_words="" if state == RUNNING else last_words(pod, status),
        news_from=summary.written if summary.may_be_behind(time.time()) else 0,
    )


def _release(stored: Mapping[str, bytes]) -> str:
    by_capability = {str(capability): name.removeprefix("v") for capability, name in RELEASES.items()}
    return by_capability.get(text_of(stored, "tailscale_capver"), "")


def pod_state(pod: Pod, status: ContainerStatus | None) -> str:
    if pod.metadata.deletion_timestamp:
        return "Terminating"
    if status is None:
        return pod.status.phase if pod.status.phase != RUNNING else "NotReady"
    if why := status.state.get("waiting") or status.state.get("terminated"):
        return why.reason or "Stopped"
    return RUNNING if status.ready else "NotReady"


def last_words(pod: Pod, status: ContainerStatus | None) -> str:
    """Return why a container does not run: its own termination message, or else what the kubelet or scheduler says."""
    failing_init = (each for each in pod.status.init_container_statuses if not each.ready)
    if not (status := next(failing_init, status)):
        return next((each.message for each in pod.status.conditions if each.status == "False" and each.message), "")
    ended = status.state.get("terminated") or status.last_state.get("terminated")
    if ended and ended.reason == "OOMKilled":
        return "It was killed for memory. Raise the container's memory limit."
    waiting = status.state.get("waiting")
    is_only_backing_off = waiting and waiting.reason == "CrashLoopBackOff"
    said = waiting.message if waiting and not is_only_backing_off else ""
    return " ".join((said or (ended.message if ended else "")).split())


def summary_of(pod: Metadata, stored: Mapping[str, bytes]) -> Summary:
    """Return this Pod's summary. An earlier Pod's is ignored, since Tailscale's entrypoint leaves our key as it is."""
    summary = parse_summary(stored.get(SUMMARY_KEY))
    made = pod.creation_timestamp.timestamp() if pod.creation_timestamp else 0
    is_this_pods = summary.pod_uid == pod.uid if summary.pod_uid else summary.started >= made
    return summary if is_this_pods else Summary("")


def _services(stored: Mapping[str, bytes]) -> Iterator[str]:
    if prefs := stored_prefs(stored):
        yield from sorted(prefs.advertised)
        yield from prefs.advertise_routes or ()
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        yield from sorted(msgspec.json.decode(stored.get(EGRESS_STATUS, b"{}"), type=_EgressStatus).services or ())


class _EgressStatus(Struct):
    services: dict[str, msgspec.Raw] | None = None


def text_of(stored: Mapping[str, bytes], key: str) -> str:
    return stored.get(key, b"").decode(errors="replace")


def changes_for_the_worse(before: Sequence[Proxy], after: Sequence[Proxy]) -> Iterator[str]:
    """Name what is worse than before. A name or an ID that is absent counts as unknown, not as changed."""
    now = {(each.namespace, each.name): each for each in after}
    for old in before:
        if (new := now.get((old.namespace, old.name))) is None:
            yield f"{old.name} ({old.serves}) is gone."
            continue
        for what, was, is_now in (("name", old.device_name, new.device_name), ("ID", old.device_id, new.device_id)):
            if was and is_now and was != is_now:
                yield f"{old.name}: its device's {what} changed from {was} to {is_now}."
        restarts = new.restarts - old.restarts if new.pod_uid == old.pod_uid else new.restarts  # A new Pod has its own.
        if old.well and not new.well:
            why = new.troubles[0] if new.pod_state == RUNNING else f"its Pod's state is {new.pod_state}."
            yield f"{old.name} is no longer well: {why}"
        elif old.well and restarts > 0:  # One that keeps crashing looks well between two crashes.
            yield f"{old.name} is no longer well: its container's restarts rose by {restarts}. Read its previous log."
