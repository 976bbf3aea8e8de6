package main

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"reflect"
	"strings"
	"sync"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// private reaches a field that the test server does not export. It panics if another release changes that field.
func private[T any](l *lab, name string) *T {
	field := reflect.ValueOf(l.control).Elem().FieldByName(name)
	return reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Interface().(*T)
}

// wrapRegistration gets in front of a call that travels inside Noise. The test server's own hook can only answer 429.
func (l *lab) wrapRegistration() {
	// The test server makes its mux at its first request.
	l.control.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/generate_204", nil))
	mux := *private[*http.ServeMux](l, "mux")
	register, _ := mux.Handler(httptest.NewRequest("POST", "/machine/register", nil))
	mux.HandleFunc("POST /machine/register", func(w http.ResponseWriter, r *http.Request) {
		if l.turnsAway(w, "register") {
			return
		}
		var request tailcfg.RegisterRequest
		json.NewDecoder(r.Body).Decode(&request)
		var tags []string
		if l.headscale != nil {
			var answer *tailcfg.RegisterResponse
			if answer, tags = l.judgeAsHeadscale(r, &request); answer != nil {
				json.NewEncoder(w).Encode(answer)
				return
			}
			request.Followup = ""
		}
		l.replaceKey(&request)
		body, _ := json.Marshal(request)
		r.Body = io.NopCloser(bytes.NewReader(body))
		if request.Followup != "" { // It waits for a person, and its node exists already.
			register.ServeHTTP(w, r)
		} else {
			l.registerAtOnce(register, w, r, &request, tags)
		}
		l.nameLoginsAfterNodes()
		if l.replacesKeys.Load() {
			l.control.SetMasqueradeAddresses(nil) // It sends every node a new map.
		}
	})
}

// registerAtOnce holds the mutex, so that no test sees a new node before it has its own ID.
func (l *lab) registerAtOnce(
	register http.Handler, w http.ResponseWriter, r *http.Request, request *tailcfg.RegisterRequest, tags []string,
) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if request.Auth != nil && request.Auth.AuthKey == l.refusedKey {
		json.NewEncoder(w).Encode(tailcfg.RegisterResponse{Error: "invalid authkey"})
		return
	}
	isNew := l.control.Node(request.NodeKey) == nil && l.control.Node(request.OldNodeKey) == nil
	register.ServeHTTP(w, r)
	l.finishNode(request.NodeKey, isNew, tags)
	if node := l.control.Node(request.NodeKey); node != nil && request.Auth != nil {
		l.keysSeen[node.ID] = append(l.keysSeen[node.ID], request.Auth.AuthKey)
	}
}

// replaceKey does what the real service does when a node logs in again: the new key takes the old one's place, with its
// approvals and no expiry. The test server would keep both keys.
func (l *lab) replaceKey(request *tailcfg.RegisterRequest) {
	if !l.replacesKeys.Load() {
		return
	}
	mu := private[sync.Mutex](l, "mu")
	mu.Lock()
	defer mu.Unlock()
	old, now := request.OldNodeKey, request.NodeKey
	if node := (*private[map[key.NodePublic]*tailcfg.Node](l, "nodes"))[old]; node != nil && old != now {
		node.Key, node.KeyExpiry = now, time.Time{}
		move[*tailcfg.Node](l, "nodes", old, now)
		move[*tailcfg.User](l, "users", old, now)
		move[*tailcfg.Login](l, "logins", old, now)
		move[[]netip.Prefix](l, "nodeSubnetRoutes", old, now)
		move[tailcfg.NodeCapMap](l, "nodeCapMaps", old, now)
	}
	request.OldNodeKey = key.NodePublic{} // While there is one, the test server never says that a key has expired.
}

func move[T any](l *lab, name string, old, now key.NodePublic) {
	byKey := *private[map[key.NodePublic]T](l, name)
	if value, found := byKey[old]; found {
		byKey[now] = value
		delete(byKey, old)
	}
}

// nameLoginsAfterNodes does what the real service does for a tagged node.
// Operator v1.102 takes the tailnet's DNS suffix from that login name.
func (l *lab) nameLoginsAfterNodes() {
	nodes := l.control.AllNodes()
	mu := private[sync.Mutex](l, "mu")
	mu.Lock()
	defer mu.Unlock()
	logins := *private[map[key.NodePublic]*tailcfg.Login](l, "logins")
	for _, n := range nodes {
		if login := logins[n.Key]; login != nil {
			login.LoginName = strings.TrimSuffix(n.Name, ".")
		}
	}
}
