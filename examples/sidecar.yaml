# A sidecar with no operator: the tailnet reaches `app` on port 8080. First:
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
  containers:
    - name: tailscale
      image: registry.example.com/containerboot:0.1.0
      env:
        - {name: TS_KUBE_SECRET, value: app-tailscale}
        - {name: TS_AUTH_ONCE, value: "true"}
        - {name: TS_ENABLE_HEALTH_CHECK, value: "true"}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
      readinessProbe:
        httpGet: {path: /healthz, port: 9002}
      securityContext: {runAsUser: 1000, runAsGroup: 1000}
    - name: app
      image: nginxinc/nginx-unprivileged:stable
