# One node for two containers that keep their own networks: https://shop.<your tailnet>.ts.net, and /api below it.
services:
  tailscale:
    image: registry.example.com/containerboot:0.2.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: shop
      TS_STATE_DIR: /var/lib/tailscale
      CONTAINERBOOT_SERVE: web:8080 /api=api:8080
    volumes:
      - state:/var/lib/tailscale
    restart: unless-stopped
  web:
    image: nginxinc/nginx-unprivileged:stable
    restart: unless-stopped
  api:
    image: nginxinc/nginx-unprivileged:stable
    restart: unless-stopped
volumes:
  state:
