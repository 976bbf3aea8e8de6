# CONTAINERBOOT_WATCH for two ProxyGroups: `ingress`, of type ingress, and `egress`, of type egress. Put your groups' names
# in the Role and the RoleBinding, and the operator's namespace in place of `tailscale`.
apiVersion: tailscale.com/v1alpha1
kind: ProxyClass
metadata:
  name: containerboot
spec:
  statefulSet:
    pod:
      tailscaleContainer:
        image: registry.example.com/containerboot:0.2.0
        env:
          - {name: CONTAINERBOOT_WATCH, value: "true"}
      tailscaleInitContainer:
        image: registry.example.com/containerboot:0.2.0
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: containerboot-watch
  namespace: tailscale
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [ingress-ingress-config, egress-egress-config]  # <group>-<type>-config
    verbs: [get, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: containerboot-watch
  namespace: tailscale
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: containerboot-watch}
subjects:  # The operator names a group's service account as the group.
  - {kind: ServiceAccount, name: ingress, namespace: tailscale}
  - {kind: ServiceAccount, name: egress, namespace: tailscale}
