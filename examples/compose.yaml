# Serves `app` at https://app.<your tailnet>.ts.net. Run: TS_AUTHKEY=tskey-auth-... docker compose up
services:
  tailscale:
    image: registry.example.com/containerboot:0.2.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: app
      TS_STATE_DIR: /var/lib/tailscale
      CONTAINERBOOT_SERVE: app:8080
    volumes:
      - state:/var/lib/tailscale
    restart: unless-stopped
  app:
    image: nginxinc/nginx-unprivileged:stable
    restart: unless-stopped
volumes:
  state:
