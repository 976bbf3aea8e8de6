"""The parts of the cluster's objects that `fleet` and `why` read."""

from datetime import datetime

from msgspec import Struct, field


class Metadata(Struct, rename="camel"):
    name: str
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: list[str] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Object(Struct, rename="camel"):
    metadata: Metadata

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.metadata.namespace}/{self.metadata.name}"


class Condition(Struct):
    type: str = ""
    status: str = ""
    message: str = ""


class _Variable(Struct):
    name: str
    value: str = ""


class Container(Struct):
    name: str
    image: str = ""
    env: list[_Variable] = []

    def variable(self, name: str) -> str:
        return next((each.value for each in reversed(self.env) if each.name == name), "")


class _PodSpec(Struct):
    containers: list[Container]


class _Why(Struct):
    reason: str = ""
    message: str = ""


class ContainerStatus(Struct, rename="camel"):
    name: str
    ready: bool = False
    restart_count: int = 0
    image_id: str = field(name="imageID", default="")
    state: dict[str, _Why] = {}
    last_state: dict[str, _Why] = {}


class _PodStatus(Struct, rename="camel"):
    phase: str = "Pending"
    conditions: list[Condition] = []
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(Object):
    spec: _PodSpec
    status: _PodStatus = field(default_factory=_PodStatus)


class Secret(Object):
    data: dict[str, bytes] = {}


class ConfigMap(Object):
    binary_data: dict[str, bytes] = {}


class _Published(Struct):
    hostname: str = ""
    ip: str = ""


class _LoadBalancer(Struct):
    ingress: list[_Published] = []


class _Status(Struct, rename="camel"):
    load_balancer: _LoadBalancer = field(default_factory=_LoadBalancer)
    conditions: list[Condition] = []


class ServicePort(Struct, rename="camel"):
    port: int
    name: str = ""
    protocol: str = "TCP"
    app_protocol: str = ""
    target_port: int | str = 0


class _ServiceSpec(Struct, rename="camel"):
    type: str = "ClusterIP"
    cluster_ip: str = field(name="clusterIP", default="")
    external_name: str = ""
    load_balancer_class: str = ""
    selector: dict[str, str] = {}
    ports: list[ServicePort] = []


class Service(Object):
    spec: _ServiceSpec = field(default_factory=_ServiceSpec)
    status: _Status = field(default_factory=_Status)


class BackendPort(Struct, frozen=True):
    name: str = ""
    number: int = 0

    def __str__(self) -> str:
        return self.name or str(self.number)


class ServiceBackend(Struct, frozen=True):
    name: str
    port: BackendPort = BackendPort()


class _Backend(Struct):
    service: ServiceBackend | None = None


class _Path(Struct):
    backend: _Backend
    path: str = ""


class _Paths(Struct):
    paths: list[_Path] = []


class _Rule(Struct):
    host: str = ""
    http: _Paths = field(default_factory=_Paths)


class _Tls(Struct):
    hosts: list[str] = []


class _IngressSpec(Struct, rename="camel"):
    ingress_class_name: str = ""
    default_backend: _Backend = field(default_factory=_Backend)
    tls: list[_Tls] = []
    rules: list[_Rule] = []


class Ingress(Object):
    spec: _IngressSpec = field(default_factory=_IngressSpec)
    status: _Status = field(default_factory=_Status)


class _Readiness(Struct):
    ready: bool | None = None  # Unknown counts as ready.


class _Endpoint(Struct):
    conditions: _Readiness = field(default_factory=_Readiness)


class _SlicePort(Struct):
    name: str = ""
    port: int = 0


class EndpointSlice(Object):
    endpoints: list[_Endpoint] | None = None
    ports: list[_SlicePort] | None = None


class Event(Object):
    message: str = ""
    last_timestamp: str | None = None
