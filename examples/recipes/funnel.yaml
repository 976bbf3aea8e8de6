# PUBLIC: anyone on the internet reaches https://blog.<your tailnet>.ts.net. The node needs the attribute "funnel".
services:
  tailscale:
    image: registry.example.com/containerboot:0.2.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: blog
      TS_STATE_DIR: /var/lib/tailscale
      CONTAINERBOOT_SERVE: funnel=web:8080
    volumes:
      - state:/var/lib/tailscale
    restart: unless-stopped
  web:
    image: nginxinc/nginx-unprivileged:stable
    restart: unless-stopped
volumes:
  state:
