# A sidecar with no operator: the tailnet reaches `app` on port 8080. It meets the `restricted` Pod Security level,
# and needs Kubernetes 1.29. First:
#   kubectl create secret generic app-tailscale --from-literal=authkey=tskey-auth-...
apiVersion: v1
kind: ServiceAccount
metadata:
  name: app
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: app-tailscale
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [app-tailscale]
    verbs: [get, update, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: app-tailscale
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: app-tailscale}
subjects:
  - {kind: ServiceAccount, name: app}
---
apiVersion: v1
kind: Pod
metadata:
  name: app
spec:
  serviceAccountName: app
  automountServiceAccountToken: false  # The token reads the node's keys, so only the sidecar gets it.
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: tailscale
      image: registry.example.com/containerboot:0.2.0
      restartPolicy: Always  # A native sidecar: it starts before the app, and stops after it.
      env:
        - {name: TS_KUBE_SECRET, value: app-tailscale}
        - {name: TS_AUTH_ONCE, value: "true"}
        - {name: TS_SOCKET, value: /var/run/tailscale/tailscaled.sock}
        - {name: TS_ENABLE_HEALTH_CHECK, value: "true"}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
      readinessProbe:
        httpGet: {path: /healthz, port: 9002}
      resources:
        limits: {memory: 128Mi}
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: socket, mountPath: /var/run/tailscale}  # So that a plain `tailscale` command finds the daemon.
        - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  containers:
    - name: app
      image: nginxinc/nginx-unprivileged:stable
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  volumes:
    - {name: socket, emptyDir: {}}
    - name: token
      projected:
        sources:
          - serviceAccountToken: {path: token}
          - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
          - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
