# Prometheus alert rules. For a PrometheusRule, put `groups` under its `spec`.
# A release has this file at /usr/share/containerboot/alerts.yaml, with its own manual in place of git.example.com.
# A ServiceMonitor has a label `service` of its own, and renames ours to `exported_service`.
groups:
  - name: containerboot
    rules:
      - alert: ContainerbootUnhealthy
        expr: containerboot_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} carries no traffic."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#it-runs-but-never-becomes-healthy
      - alert: ContainerbootUnreachable
        # The operator's ServiceMonitor gives the label. Any other target is ours if it has had our series in the last day.
        expr: up{ts_proxy_type!=""} == 0 or (up == 0 and last_over_time(containerboot_healthy[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped, so none of its other alerts can fire."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#the-container-exits
      - alert: ContainerbootDaemonDown
        expr: containerboot_daemon_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "tailscaled does not answer on {{ $labels.instance }}."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#tailscaled-stops-or-freezes
      - alert: ContainerbootDaemonRestarting
        expr: increase(containerboot_daemon_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "tailscaled keeps being started again on {{ $labels.instance }}."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#tailscaled-stops-or-freezes
      - alert: ContainerbootTrouble
        expr: sum without (subject) (containerboot_troubles) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready: {{ $labels.kind }}."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#it-is-healthy-but-traffic-does-not-arrive
      - alert: ContainerbootControlDisconnected
        expr: containerboot_control_connected == 0 and containerboot_healthy == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The control server is not talking to {{ $labels.instance }}."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#it-is-healthy-but-traffic-does-not-arrive
      - alert: ContainerbootBackendDown
        expr: label_replace(containerboot_backend_up, "service", "$1", "exported_service", "(.+)") == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The backend of {{ $labels.service }}, {{ $labels.backend }}, takes no connection."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#notices
      - alert: ContainerbootVisitsFailing
        expr: containerboot_notices{kind="visits"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Visits to {{ $labels.subject }} mostly fail on {{ $labels.instance }}."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#visits-that-fail
      - alert: ContainerbootKeyExpiring
        expr: containerboot_key_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The node key of {{ $labels.instance }} expires within 14 days."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#notices
      - alert: ContainerbootCertificateExpiring
        expr: containerboot_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The certificate for {{ $labels.domain }} on {{ $labels.instance }} expires within 14 days."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#notices
      - alert: ContainerbootNotice
        expr: sum without (subject) (containerboot_notices{kind!~"backend|visits|key_expiry|certificate_expiry"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} needs a person: {{ $labels.kind }}."
          runbook_url: https://git.example.com/containerboot/docs/troubleshooting.md#notices
