# Runs the operator's proxies on this image. Select it with spec.proxyClass on a ProxyGroup or Connector, or with the
# label tailscale.com/proxy-class on a Service or Ingress. kustomize's `images:` does not reach these two fields.
apiVersion: tailscale.com/v1alpha1
kind: ProxyClass
metadata:
  name: containerboot
spec:
  statefulSet:
    pod:
      tailscaleContainer:
        image: registry.example.com/containerboot:0.2.0
      tailscaleInitContainer:
        image: registry.example.com/containerboot:0.2.0
