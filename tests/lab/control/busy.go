package main

import (
	"encoding/json"
	"net/http"
	"strconv"
)

// busy is a call that is being turned away, as an overloaded service would.
type busy struct {
	Call         string // "register", or a path under /api/v2/.
	Status       int    // 0 serves it again.
	RetrySeconds int
	turnedAway   int
}

// turnsAway answers for a call that is busy, and says whether it did.
func (l *lab) turnsAway(w http.ResponseWriter, call string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	b := l.busy[call]
	if b == nil || b.Status == 0 {
		return false
	}
	b.turnedAway++
	w.Header().Set("Retry-After", strconv.Itoa(b.RetrySeconds))
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(b.Status)
	// Not the status's own words, so that no client can depend on them.
	json.NewEncoder(w).Encode(map[string]string{"message": "come back later"})
	return true
}

func (l *lab) addBusy(mux *http.ServeMux) {
	l.busy = map[string]*busy{}
	route(l, mux, "busy", func(in busy) any {
		l.busy[in.Call] = &in
		return nil
	})
	route(l, mux, "turned-away", func(call string) any { return l.busy[call].turnedAway })
}
