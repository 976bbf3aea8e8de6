// The lab's control server: Tailscale's test server, a relay, and routes that let tests steer the tailnet.
package main

import (
	"encoding/json"
	"flag"
	"log"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/dnstype"
	"tailscale.com/types/logger"
)

const domain = "lab.ts.net"

// outsideTests is the little of testing.TB that the relay uses.
type outsideTests struct{ testing.TB }

func (outsideTests) Helper()             {}
func (outsideTests) Cleanup(func())      {}
func (outsideTests) Logf(string, ...any) {}
func (outsideTests) Fatal(args ...any)   { log.Fatal(args...) }

type lab struct {
	control      *testcontrol.Server
	replacesKeys atomic.Bool

	mu          sync.Mutex
	hijacked    []net.Conn
	services    map[string]map[string]any
	certDomains []string
	records     []tailcfg.DNSRecord
	magicDNS    bool
	resolvers   []*dnstype.Resolver
	apiCalls    []string
	busy        map[string]*busy
	headscale   *headscale // Nil in the test server's own manner.
	highestID   tailcfg.NodeID
	keysSeen    map[tailcfg.NodeID][]string
	refusedKey  string // Even from a known node.
}

func (l *lab) cutConnections() {
	for _, conn := range l.hijacked {
		conn.Close()
	}
}

func main() {
	listen := flag.String("listen", "", "IP:port")
	manner := flag.String("manner", "test", "test or headscale")
	baseDomain := flag.String("domain", domain, "what follows a node's name; may be empty")
	wireGuard := flag.String("wireguard", "", "be a WireGuard server with this config, and no control server")
	site := flag.String("site", "", "be a web site at this address, and no control server")
	loadJSON := flag.String("load", "", "put this load on a site, and end")
	flag.Parse()
	if *site != "" {
		runSite(*site)
	}
	if *loadJSON != "" {
		var wanted load
		if err := json.Unmarshal([]byte(*loadJSON), &wanted); err != nil {
			log.Fatal(err)
		}
		wanted.run()
		return
	}
	if *wireGuard != "" {
		runWireGuard(*wireGuard)
		return
	}
	host, _, err := net.SplitHostPort(*listen)
	if err != nil {
		log.Fatal(err)
	}
	l := &lab{services: map[string]map[string]any{}, control: &testcontrol.Server{
		Logf:            logger.Discard,
		ExplicitBaseURL: "http://" + *listen,
		DERPMap:         integration.RunDERPAndSTUN(outsideTests{}, logger.Discard, host),
		MagicDNSDomain:  *baseDomain,
		DNSConfig:       &tailcfg.DNSConfig{},
		AllOnline:       true,
		// A real tailnet must ask for it. Each tailscaled then reads the table of sockets every second.
		CollectServices: "false",
	}}
	l.keysSeen = map[tailcfg.NodeID][]string{}
	if *manner == "headscale" {
		l.behaveAsHeadscale()
	}
	mux := http.NewServeMux()
	for _, path := range []string{"/key", "/ts2021", "/machine/", "/generate_204"} {
		mux.Handle(path, l.control)
	}
	l.addSteering(mux)
	l.addAdminAPI(mux)
	l.addBusy(mux)
	l.addHeadscaleSteering(mux)
	l.wrapRegistration()
	l.wrapMaps()
	server := &http.Server{Addr: *listen, Handler: mux, ConnState: func(conn net.Conn, state http.ConnState) {
		if state == http.StateHijacked {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.hijacked = append(l.hijacked, conn)
		}
	}}
	log.Fatal(server.ListenAndServe())
}
