package main

import (
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"sync"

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
		if !l.turnsAway(w, "register") {
			register.ServeHTTP(w, r)
			l.nameLoginsAfterNodes()
		}
	})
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
