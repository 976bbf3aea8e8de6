# A Job that reaches the tailnet and leaves no device behind. It needs Kubernetes 1.29, and an ephemeral key:
#   kubectl create secret generic job-tailscale --from-literal=authkey=tskey-auth-...
apiVersion: batch/v1
kind: Job
metadata:
  name: job
spec:
  template:
    spec:
      restartPolicy: OnFailure
      initContainers:
        - name: tailscale
          image: registry.example.com/containerboot:0.2.0
          restartPolicy: Always  # A native sidecar: the kubelet stops it when the job has ended.
          env:
            - {name: TS_AUTHKEY, valueFrom: {secretKeyRef: {name: job-tailscale, key: authkey}}}
            - {name: TS_KUBE_SECRET, value: ""}
            - {name: TS_OUTBOUND_HTTP_PROXY_LISTEN, value: "127.0.0.1:1055"}
            - {name: TS_ENABLE_HEALTH_CHECK, value: "true"}
            - {name: CONTAINERBOOT_LOGOUT, value: "true"}
          startupProbe:  # The job starts once this passes.
            httpGet: {path: /healthz, port: 9002}
            periodSeconds: 1
            failureThreshold: 60
      containers:
        - name: job
          image: curlimages/curl
          args: [--fail, --proxy, "http://127.0.0.1:1055", "http://db:8080/"]
