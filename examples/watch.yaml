# Lets every ProxyGroup in the operator's namespace, here `tailscale`, follow its ConfigMap, so that a new Service on it
# answers in seconds. Each Pod in that namespace may then read any ConfigMap there.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: containerboot-watch
  namespace: tailscale
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: containerboot-watch
  namespace: tailscale
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: containerboot-watch}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts:tailscale"}
