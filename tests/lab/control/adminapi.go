package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
)

// addAdminAPI answers the calls that the operator, and the CLI's OAuth and identity logins, make to Tailscale's API.
func (l *lab) addAdminAPI(mux *http.ServeMux) {
	handle := func(method, path string, answer func(name string, body []byte) (int, any)) {
		mux.HandleFunc(method+" /api/v2/"+path, func(w http.ResponseWriter, r *http.Request) {
			if l.turnsAway(w, path) {
				return
			}
			body, _ := io.ReadAll(r.Body)
			_, password, _ := r.BasicAuth()
			l.mu.Lock()
			defer l.mu.Unlock()
			l.apiCalls = append(l.apiCalls, fmt.Sprint(r.Method, " ", r.URL.Path, " ", password, " ", string(body)))
			status, reply := answer(r.PathValue("name"), body)
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(status)
			json.NewEncoder(w).Encode(reply)
		})
	}
	always := func(reply any) func(string, []byte) (int, any) {
		return func(string, []byte) (int, any) { return http.StatusOK, reply }
	}
	token := always(map[string]any{"access_token": "lab-token", "token_type": "Bearer", "expires_in": 3600})
	handle("POST", "oauth/token", token)
	handle("POST", "oauth/token-exchange", token)
	// A test can choose the next key, and only that one.
	nextKey := ""
	route(l, mux, "next-key", func(key string) any {
		nextKey = key
		return nil
	})
	handle("POST", "tailnet/-/keys", func(_ string, body []byte) (int, any) {
		if strings.Contains(string(body), "tag:not-ours") {
			return http.StatusBadRequest, map[string]any{"message": "requested tags [tag:not-ours] are invalid or not permitted"}
		}
		key := cmp.Or(nextKey, "tskey-auth-minted")
		nextKey = ""
		return http.StatusOK, map[string]any{"key": key}
	})
	handle("DELETE", "device/{name}", always(struct{}{}))
	handle("GET", "tailnet/-/vip-services", func(string, []byte) (int, any) {
		return http.StatusOK, map[string]any{"vipServices": slices.Collect(maps.Values(l.services))}
	})
	handle("GET", "tailnet/-/vip-services/{name}", func(name string, _ []byte) (int, any) {
		if service, found := l.services[name]; found {
			return http.StatusOK, service
		}
		return http.StatusNotFound, map[string]any{"message": "not found"}
	})
	handle("DELETE", "tailnet/-/vip-services/{name}", func(name string, _ []byte) (int, any) {
		delete(l.services, name)
		return http.StatusOK, struct{}{}
	})
	number := 0
	handle("PUT", "tailnet/-/vip-services/{name}", func(name string, body []byte) (int, any) {
		service := map[string]any{}
		if err := json.Unmarshal(body, &service); err != nil {
			return http.StatusBadRequest, map[string]any{"message": err.Error()}
		}
		if old, found := l.services[name]; found {
			service["addrs"] = old["addrs"]
		} else {
			number++
			service["addrs"] = []string{fmt.Sprint("100.100.9.", number), fmt.Sprint("fd7a:115c:a1e0::9:", number)}
			l.certDomains = append(l.certDomains, strings.TrimPrefix(name, "svc:")+"."+domain)
			l.publish()
		}
		l.services[name] = service
		return http.StatusOK, service
	})
}
