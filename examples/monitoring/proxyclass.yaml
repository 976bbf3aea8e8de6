# Metrics and health for the operator's proxies, on port 9002.
apiVersion: tailscale.com/v1alpha1
kind: ProxyClass
metadata:
  name: containerboot
spec:
  metrics:
    enable: true
    serviceMonitor:
      enable: false  # True if the cluster has the Prometheus operator.
  statefulSet:
    pod:
      tailscaleContainer:
        image: registry.example.com/containerboot:0.2.0
        debug:
          enable: false  # Otherwise metrics bring tailscaled's debug routes with them.
        env:
          - {name: TS_ENABLE_HEALTH_CHECK, value: "true"}
      tailscaleInitContainer:
        image: registry.example.com/containerboot:0.2.0
