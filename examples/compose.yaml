# Serves `app` at https://app.<your tailnet>.ts.net. Run: TS_AUTHKEY=tskey-auth-... docker compose up
services:
  tailscale:
    image: registry.example.com/containerboot:0.1.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: app
      TS_STATE_DIR: /var/lib/tailscale
      TS_SERVE_CONFIG: /config/serve.json
    volumes:
      - state:/var/lib/tailscale
      - ./serve.json:/config/serve.json:ro
    healthcheck:
      test: [CMD, containerbootctl, health]
    restart: unless-stopped
  app:
    image: nginxinc/nginx-unprivileged:stable
    network_mode: service:tailscale
volumes:
  state:
