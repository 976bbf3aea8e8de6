package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"sync"
	"time"

	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
	"tailscale.com/util/set"
)

// authKey is what Headscale knows of a key that it has issued.
type authKey struct {
	Expired, SingleUse, Ephemeral bool
	Tags                          []string
	isUsed                        bool
}

// headscale is what the server keeps in order to answer as Headscale does. The lab's mutex guards it.
type headscale struct {
	onlyKey   string // If it is empty, a key that was never described is valid too.
	keys      map[string]*authKey
	pending   map[string]chan struct{} // By URL. It closes when a person has opened that.
	ephemeral set.Set[key.NodePublic]
	logins    int
}

func (l *lab) behaveAsHeadscale() {
	l.headscale = &headscale{
		keys: map[string]*authKey{}, pending: map[string]chan struct{}{}, ephemeral: set.Set[key.NodePublic]{},
	}
	l.control.DNSConfig = nil
	l.control.DefaultNodeCapabilities = &tailcfg.NodeCapMap{}
	l.replacesKeys.Store(true)
}

// checkKey returns the key, or Headscale's words for why it cannot be used.
func (h *headscale) checkKey(text string) (*authKey, string) {
	known := h.keys[text]
	switch {
	case known == nil && (h.onlyKey == "" || h.onlyKey == text):
		return &authKey{}, ""
	case known == nil:
		return nil, "invalid pre auth key"
	case known.Expired:
		return nil, "authkey expired"
	case known.SingleUse && known.isUsed:
		return nil, "authkey already used"
	}
	return known, ""
}

// judgeAsHeadscale returns Headscale's own answer to a registration, or nil if the node is to be let in, with these tags.
func (l *lab) judgeAsHeadscale(r *http.Request, request *tailcfg.RegisterRequest) (*tailcfg.RegisterResponse, []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	h, node := l.headscale, l.control.Node(request.NodeKey)
	if pending := h.pending[request.Followup]; pending != nil {
		l.mu.Unlock()
		defer l.mu.Lock()
		select {
		case <-pending:
			return nil, nil
		case <-r.Context().Done():
			return &tailcfg.RegisterResponse{Error: "the client has gone"}, nil
		}
	}
	if isLogout := !request.Expiry.IsZero() && request.Expiry.Before(time.Now()); isLogout {
		if node != nil && h.ephemeral.Contains(node.Key) {
			l.forget(node)
		} else if node != nil {
			node.KeyExpiry = request.Expiry
			l.control.UpdateNode(node)
		}
		return &tailcfg.RegisterResponse{}, nil
	}
	if request.Auth == nil {
		if node != nil {
			return nil, nil
		}
		h.logins++
		url := fmt.Sprintf("%s/register/hskey-authreq-%024d", l.control.BaseURL(), h.logins)
		h.pending[url] = make(chan struct{})
		return &tailcfg.RegisterResponse{AuthURL: url}, nil
	}
	presented, refusal := h.checkKey(request.Auth.AuthKey)
	isNew := node == nil && l.control.Node(request.OldNodeKey) == nil
	switch {
	case refusal != "" && node != nil: // A known node passes with a spent or expired key.
		return nil, nil
	case refusal != "":
		return &tailcfg.RegisterResponse{Error: refusal}, nil
	case isNew && len(request.Hostinfo.RequestTags) > 0:
		words := "handling register with auth key: creating new node: requested tags %v are invalid or not permitted"
		return &tailcfg.RegisterResponse{Error: fmt.Sprintf(words, request.Hostinfo.RequestTags)}, nil
	}
	presented.isUsed = true
	if presented.Ephemeral {
		h.ephemeral.Add(request.NodeKey)
	}
	return nil, presented.Tags
}

// finishNode gives a node its tags, and a new one an ID that no forgotten node has had. The caller holds the mutex.
func (l *lab) finishNode(nodeKey key.NodePublic, isNew bool, tags []string) {
	mu := private[sync.Mutex](l, "mu")
	mu.Lock()
	defer mu.Unlock()
	node := (*private[map[key.NodePublic]*tailcfg.Node](l, "nodes"))[nodeKey]
	if node == nil {
		return
	}
	if tags != nil {
		node.Tags = tags
	}
	if !isNew {
		return
	}
	node.Capabilities = append(node.Capabilities, tailcfg.CapabilitySSH) // As both real servers grant.
	node.ID = max(node.ID, l.highestID+1)
	l.highestID = node.ID
	node.StableID = tailcfg.StableNodeID(fmt.Sprintf("TESTCTRL%08x", int(node.ID)))
	if l.headscale != nil {
		node.StableID = tailcfg.StableNodeID(fmt.Sprint(int(node.ID)))
	}
	ipv4 := netip.AddrFrom4([4]byte{100, 64, byte(node.ID >> 8), byte(node.ID)})
	node.Addresses = []netip.Prefix{netip.PrefixFrom(ipv4, 32), netip.PrefixFrom(tsaddr.Tailscale4To6(ipv4), 128)}
	node.AllowedIPs = node.Addresses
}

// silence leaves a node's stream open, with nothing on it but keep-alives.
func (l *lab) silence(node *tailcfg.Node) {
	l.control.AddRawMapResponse(node.Key, &tailcfg.MapResponse{KeepAlive: true})
}

// resumeMaps has the test server send a node whole maps again, which it stops doing after a raw one.
func (l *lab) resumeMaps(node *tailcfg.Node) {
	mu := private[sync.Mutex](l, "mu")
	mu.Lock()
	defer mu.Unlock()
	delete(*private[set.Set[key.NodePublic]](l, "suppressAutoMapResponses"), node.Key)
}

// forget deletes a node and tells its peers. Headscale says nothing to the node itself. The caller holds the mutex.
func (l *lab) forget(node *tailcfg.Node) {
	if l.headscale != nil {
		l.silence(node)
	}
	mu := private[sync.Mutex](l, "mu")
	mu.Lock()
	nodes := *private[map[key.NodePublic]*tailcfg.Node](l, "nodes")
	maps.DeleteFunc(nodes, func(_ key.NodePublic, each *tailcfg.Node) bool { return each.ID == node.ID })
	queues := private[map[key.NodePublic][]any](l, "msgToSend")
	if *queues == nil {
		*queues = map[key.NodePublic][]any{}
	}
	for peer := range nodes {
		(*queues)[peer] = append((*queues)[peer], &tailcfg.MapResponse{PeersRemoved: []tailcfg.NodeID{node.ID}})
	}
	mu.Unlock()
	l.publish()
	if l.headscale == nil {
		l.cutConnections()
	}
}

// wrapMaps answers 404 for a node that is not known, as both real servers do.
func (l *lab) wrapMaps() {
	mux := *private[*http.ServeMux](l, "mux")
	serveMap, _ := mux.Handler(httptest.NewRequest("POST", "/machine/map", nil))
	mux.HandleFunc("POST /machine/map", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		var request tailcfg.MapRequest
		json.Unmarshal(body, &request)
		node := l.control.Node(request.NodeKey)
		if node == nil {
			http.Error(w, "node not found", http.StatusNotFound)
			return
		}
		if request.Stream && l.headscale != nil { // A new stream begins with a whole map.
			l.resumeMaps(node)
		}
		serveMap.ServeHTTP(w, r)
	})
}

func (l *lab) completeLogin(url string) bool {
	if l.headscale == nil {
		return l.control.CompleteAuth(url)
	}
	pending := l.headscale.pending[url]
	if pending != nil {
		close(pending)
	}
	return pending != nil
}

func (l *lab) addHeadscaleSteering(mux *http.ServeMux) {
	route(l, mux, "keys", func(keys map[string]*authKey) any {
		maps.Copy(l.headscale.keys, keys)
		return nil
	})
	// A restart cuts every connection, and a login that was pending gets another URL.
	route(l, mux, "restart", func(struct{}) any {
		if l.headscale != nil {
			clear(l.headscale.pending)
		}
		l.cutConnections()
		return nil
	})
}
