# Gives the tailnet a route to 192.168.1.0/24. Approve that route in the admin console.
services:
  tailscale:
    image: registry.example.com/containerboot:0.2.0
    environment:
      TS_AUTHKEY: ${TS_AUTHKEY}
      TS_HOSTNAME: router
      TS_STATE_DIR: /var/lib/tailscale
      TS_USERSPACE: "false"
      TS_ROUTES: 192.168.1.0/24
    cap_add: [NET_ADMIN]
    devices: [/dev/net/tun]
    sysctls:
      net.ipv4.ip_forward: 1
    volumes:
      - state:/var/lib/tailscale
    restart: unless-stopped
volumes:
  state:
