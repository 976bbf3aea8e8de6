package main

import (
	"log"

	"github.com/tailscale/wireguard-go/conn"
	"github.com/tailscale/wireguard-go/device"
	"github.com/tailscale/wireguard-go/tun"
)

// runWireGuard is a plain WireGuard server on the link wg0, for kernels that have none of their own.
func runWireGuard(config string) {
	link, err := tun.CreateTUN("wg0", 1280)
	if err != nil {
		log.Fatal(err)
	}
	server := device.NewDevice(link, conn.NewDefaultBind(), device.NewLogger(device.LogLevelError, ""))
	if err := server.IpcSet(config); err != nil {
		log.Fatal(err)
	}
	<-server.Wait()
}
