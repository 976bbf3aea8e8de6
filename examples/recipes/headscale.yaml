# Headscale issues no certificates, so this serves plain HTTP, which the tunnel encrypts: http://app
services:
  tailscale:
    image: registry.example.com/containerboot:0.2.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: app
      TS_STATE_DIR: /var/lib/tailscale
      TS_EXTRA_ARGS: --login-server=${HEADSCALE_URL}
      CONTAINERBOOT_SERVE: tcp:80=web:8080
    volumes:
      - state:/var/lib/tailscale
    restart: unless-stopped
  web:
    image: nginxinc/nginx-unprivileged:stable
    restart: unless-stopped
volumes:
  state:
