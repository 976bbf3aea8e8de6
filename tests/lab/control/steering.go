package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/types/dnstype"
	"tailscale.com/types/key"
)

// route serves POST /lab/<name>: JSON in, JSON out, one call at a time.
func route[In any](l *lab, mux *http.ServeMux, name string, handle func(In) any) {
	mux.HandleFunc("POST /lab/"+name, func(w http.ResponseWriter, r *http.Request) {
		var in In
		if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		json.NewEncoder(w).Encode(handle(in))
	})
}

func (l *lab) node(id tailcfg.NodeID) *tailcfg.Node {
	nodes := l.control.AllNodes()
	return nodes[slices.IndexFunc(nodes, func(n *tailcfg.Node) bool { return n.ID == id })]
}

// publish sends every node a whole new map.
func (l *lab) publish() {
	if l.control.DNSConfig != nil {
		l.control.DNSConfig = &tailcfg.DNSConfig{CertDomains: l.certDomains, ExtraRecords: l.records, Resolvers: l.resolvers}
		if l.magicDNS {
			l.control.DNSConfig.Proxied, l.control.DNSConfig.Domains = true, []string{domain}
		}
	}
	l.control.SetMasqueradeAddresses(nil)
}

type peer struct {
	ID        tailcfg.NodeID
	Name      string
	Addresses []netip.Prefix
	Routes    []netip.Prefix

	WireGuardOnly *struct {
		Key      key.NodePublic
		Endpoint netip.AddrPort
		Resolver string
	}
}

func (l *lab) addSteering(mux *http.ServeMux) {
	c := l.control
	peerKeys := map[tailcfg.NodeID]key.NodePublic{}
	mapOnly := func(p peer) *tailcfg.Node {
		if _, known := peerKeys[p.ID]; !known {
			peerKeys[p.ID] = key.NewNode().Public()
		}
		info := &tailcfg.Hostinfo{Hostname: p.Name, OS: "linux", IPNVersion: "1.94.2"}
		node := &tailcfg.Node{
			ID: p.ID, StableID: tailcfg.StableNodeID(fmt.Sprint("PEER", p.ID)), Name: p.Name + "." + domain + ".",
			User: 1, Key: peerKeys[p.ID], DiscoKey: key.NewDisco().Public(), HomeDERP: 1, MachineAuthorized: true,
			Addresses: p.Addresses, AllowedIPs: slices.Concat(p.Addresses, p.Routes), Hostinfo: info.View(),
		}
		if plain := p.WireGuardOnly; plain != nil {
			node.IsWireGuardOnly, node.Key, node.DiscoKey, node.HomeDERP = true, plain.Key, key.DiscoPublic{}, 0
			node.Endpoints = []netip.AddrPort{plain.Endpoint}
			node.ExitNodeDNSResolvers = []*dnstype.Resolver{{Addr: plain.Resolver}}
		}
		return node
	}
	granted := map[key.NodePublic]tailcfg.NodeCapMap{}
	grant := func(k key.NodePublic, name tailcfg.NodeCapability, values ...tailcfg.RawMessage) {
		all := tailcfg.NodeCapMap{}
		maps.Copy(all, granted[k])
		all[name], granted[k] = values, all
		c.SetNodeCapMap(k, all)
	}

	route(l, mux, "devices", func(struct{}) any {
		return slices.DeleteFunc(c.AllNodes(), func(n *tailcfg.Node) bool { return n.Machine.IsZero() })
	})
	route(l, mux, "policy", func(in struct {
		AuthKey                        string
		Interactive, Approval, NoHTTPS bool
		ReplacesKeys                   bool
	}) any {
		if l.headscale != nil { // It asks for a person whenever a new node has no key.
			l.headscale.onlyKey, c.RequireMachineAuth = in.AuthKey, in.Approval
			return nil
		}
		c.RequireAuthKey, c.RequireAuth, c.RequireMachineAuth = in.AuthKey, in.Interactive, in.Approval
		l.replacesKeys.Store(in.ReplacesKeys)
		c.DNSConfig = &tailcfg.DNSConfig{}
		if in.NoHTTPS {
			c.DNSConfig = nil
		}
		l.publish()
		return nil
	})
	route(l, mux, "complete-login", func(url string) any { return l.completeLogin(url) })
	route(l, mux, "keys-seen", func(id tailcfg.NodeID) any { return l.keysSeen[id] })
	route(l, mux, "refuse-key", func(text string) any {
		l.refusedKey = text
		return nil
	})
	route(l, mux, "forget", func(id tailcfg.NodeID) any {
		l.forget(l.node(id))
		return nil
	})
	route(l, mux, "edit", func(in struct {
		ID                tailcfg.NodeID
		Name              string
		Expired, Approved *bool
		Deleted           bool
		CachesMap         bool
		ExpiredForPeers   bool // The test server's clock stands so far back that no peer would see an expiry.
		Attribute         tailcfg.NodeCapability
		Funnel            *bool
		KeySecondsLeft    time.Duration
	}) any {
		n := l.node(in.ID)
		if in.Deleted && l.headscale != nil {
			l.forget(n)
			return nil
		}
		if in.Name != "" {
			n.Name = in.Name + "." + domain + "."
		}
		if in.Approved != nil {
			n.MachineAuthorized = *in.Approved
		}
		if in.Expired != nil {
			n.KeyExpiry = time.Time{}
			if *in.Expired {
				n.KeyExpiry = time.Unix(1, 0)
			}
		}
		n.Expired = n.Expired || in.ExpiredForPeers
		if in.KeySecondsLeft != 0 {
			n.KeyExpiry = time.Now().Add(in.KeySecondsLeft * time.Second)
		}
		if in.Funnel != nil { // A new node has it.
			isFunnel := func(c tailcfg.NodeCapability) bool { return c == tailcfg.NodeAttrFunnel }
			n.Capabilities = slices.DeleteFunc(n.Capabilities, isFunnel)
			if *in.Funnel {
				n.Capabilities = append(n.Capabilities, tailcfg.NodeAttrFunnel)
			}
		}
		if in.CachesMap {
			grant(n.Key, tailcfg.NodeAttrCacheNetworkMaps)
		}
		if in.Attribute != "" {
			grant(n.Key, in.Attribute)
		}
		if in.Deleted { // The test server cannot forget a node, but refuses the map to another machine.
			n.Machine = key.MachinePublic{}
		}
		c.UpdateNode(n)
		if in.Deleted {
			l.cutConnections()
		}
		l.publish()
		return nil
	})
	route(l, mux, "peers", func(peers []peer) any {
		for _, p := range peers {
			c.UpdateNode(mapOnly(p))
		}
		return nil
	})
	route(l, mux, "routes", func(in struct {
		ID       tailcfg.NodeID
		Routes   []netip.Prefix
		Services map[string][]netip.Addr
	}) any {
		k := l.node(in.ID).Key
		if l.headscale != nil { // Only its peers are told.
			l.silence(l.node(in.ID))
		}
		hosted, _ := json.Marshal(in.Services)
		if len(in.Services) > 0 {
			grant(k, tailcfg.NodeAttrServiceHost, tailcfg.RawMessage(hosted))
		}
		c.SetSubnetRoutes(k, in.Routes)
		l.publish()
		return nil
	})
	route(l, mux, "dns", func(in tailcfg.DNSConfig) any {
		l.certDomains, l.records, l.magicDNS, l.resolvers = in.CertDomains, in.ExtraRecords, in.Proxied, in.Resolvers
		l.publish()
		return nil
	})
	// After a delta, the test server sends that node no more whole maps.
	route(l, mux, "delta", func(in struct {
		To        tailcfg.NodeID
		Changed   []peer
		Removed   []tailcfg.NodeID
		Addresses []netip.Prefix
		Online    map[tailcfg.NodeID]bool
	}) any {
		n := l.node(in.To)
		delta := &tailcfg.MapResponse{PeersRemoved: in.Removed, OnlineChange: in.Online}
		for _, p := range in.Changed {
			delta.PeersChanged = append(delta.PeersChanged, mapOnly(p))
		}
		if in.Addresses != nil {
			n.Addresses, n.AllowedIPs, delta.Node = in.Addresses, in.Addresses, n
		}
		return c.AddRawMapResponse(n.Key, delta)
	})
	// The node then takes only these ports, and gets no more whole maps. With none listed, all is as before.
	route(l, mux, "only-ports", func(in struct {
		ID    tailcfg.NodeID
		Ports []uint16
	}) any {
		n := l.node(in.ID)
		if len(in.Ports) == 0 {
			l.resumeMaps(n)
			l.publish()
			return true
		}
		rule := tailcfg.FilterRule{SrcIPs: []string{"*"}}
		for _, port := range in.Ports {
			ports := tailcfg.PortRange{First: port, Last: port}
			rule.DstPorts = append(rule.DstPorts, tailcfg.NetPortRange{IP: "*", Ports: ports})
		}
		return c.AddRawMapResponse(n.Key, &tailcfg.MapResponse{PacketFilter: []tailcfg.FilterRule{rule}})
	})
	route(l, mux, "api-calls", func(struct{}) any { return l.apiCalls })
}
