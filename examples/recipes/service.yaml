# Hosts the Tailscale Service https://wiki.<your tailnet>.ts.net. Define svc:wiki in the admin console first, and
# approve this host there. Only a tagged node can host a Service.
services:
  tailscale:
    image: registry.example.com/containerboot:0.2.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: wiki-host
      TS_STATE_DIR: /var/lib/tailscale
      TS_EXTRA_ARGS: --advertise-tags=tag:container
      CONTAINERBOOT_SERVE: svc:wiki=web:8080
    volumes:
      - state:/var/lib/tailscale
    restart: unless-stopped
  web:
    image: nginxinc/nginx-unprivileged:stable
    restart: unless-stopped
volumes:
  state:
