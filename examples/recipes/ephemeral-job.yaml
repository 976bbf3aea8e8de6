# A job that reaches the tailnet and leaves no device behind. Use an ephemeral key. Run:
#   docker compose up --exit-code-from job
services:
  tailscale:
    image: registry.example.com/containerboot:0.2.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: job
      TS_OUTBOUND_HTTP_PROXY_LISTEN: 127.0.0.1:1055
      CONTAINERBOOT_LOGOUT: "true"
      CONTAINERBOOT_DAEMON_LOG: quiet
    healthcheck:
      test: [CMD, containerbootctl, health]
      interval: 5s
      start_period: 60s
  job:
    image: curlimages/curl
    command: [--proxy, "http://127.0.0.1:1055", "http://db:8080/"]
    network_mode: service:tailscale
    depends_on:
      tailscale: {condition: service_healthy, restart: true}
