#!/bin/sh
# Close the network if the variables look as if they want the kill switch, before Python starts or any is judged.
# Python decides in the end: it builds on these routes, or removes them. Packets wait for their retry meanwhile.
# The arguments are the tunnel and the sink, which only Python can tell if --tun is given.
tunnel=${1:-tailscale0} sink=${2:-cb-closed}

# These read a switch as settings/values.py does: false, f, 0, off, no and n are false.
is_false() { case $1 in *[Ff0]*) return 0 ;; *[Oo][Nn]*) return 1 ;; *[Nn]*) return 0 ;; esac; return 1; }
is_set() { case $1 in *[A-Za-z0-9]*) return 0 ;; esac; return 1; }

has_exit_node() { # And not --advertise-exit-node.
    case " $TS_EXTRA_ARGS" in *[!e]-exit-node[=\ ][A-Za-z0-9]* | *[!e]-exit-node[=\ ][\"\'][A-Za-z0-9]*) return 0 ;; esac
    is_false "$TS_USERSPACE" && grep -Eqis '^[^/]*"ExitNode" *: *"[^"]' "$TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR"/cap-*.hujson
}

wants_kernel_mode() {
    is_set "$TS_USERSPACE" && { is_false "$TS_USERSPACE"; return; }
    case $TS_TAILSCALED_EXTRA_ARGS in *-socks5-server* | *-outbound-http-proxy-listen*) return 1 ;; esac
    ! is_set "$TS_SOCKS5_SERVER$TS_OUTBOUND_HTTP_PROXY_LISTEN"
}

is_false "$CONTAINERBOOT_KILL_SWITCH" && exit
is_set "$CONTAINERBOOT_KILL_SWITCH" || { has_exit_node && wants_kernel_mode; } || exit 0
case $TS_TAILSCALED_EXTRA_ARGS in *-tun[=\ ]*) [ "$1" ] || exit 0 ;; esac

# Leave alone a host's network, as base/sysctls.py knows one, and one that is closed already or is another node's.
cd /proc/sys/net/ipv4/conf || exit 0
for sign in ../../core/netdev_max_backlog docker[0-9]* podman[0-9]* cni[0-9]* br-???????????? cilium_host cali??????????? \
    "$sink" "$tunnel" tailscale*; do
    [ -e "$sign" ] && exit
done

[ -e /dev/net/tun ] || { mkdir -p /dev/net && mknod -m 600 /dev/net/tun c 10 200; }
# These are a part of the routes of routes.py, which also removes the one for Docker's resolver.
routes="route add default dev $sink table 5151
rule add priority 5300 fwmark 0x80000/0xff0000 table main
rule add priority 5302 fwmark 0/0xff0000 table 5151
rule add priority 5303 unreachable"
echo "tuntap add dev $sink mode tun
link set $sink mtu 1280 up
route add 127.0.0.11 dev $sink table local
$routes" | ip -4 -batch - && echo "$routes" | ip -6 -force -batch -
