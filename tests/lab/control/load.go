package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

type zeros struct{}

func (zeros) Read(buffer []byte) (int, error) { clear(buffer); return len(buffer), nil }

// runSite takes any upload, answers /N with N bytes, and /hang-up with none.
func runSite(address string) {
	// With no keep-alive, an idle connection learns of its end only from the proxy.
	listener, err := (&net.ListenConfig{KeepAlive: -1}).Listen(context.Background(), "tcp", address)
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/hang-up" {
			panic(http.ErrAbortHandler)
		}
		io.Copy(io.Discard, r.Body)
		size, _ := strconv.ParseInt(r.URL.Path[1:], 10, 64)
		w.Header().Set("Content-Length", fmt.Sprint(size))
		io.CopyN(w, zeros{}, size)
	})))
}

type load struct {
	URL, Address      string
	Clients, Requests int   // Each client has a connection of its own, and keeps it until all are done.
	Down, Up          int64 // The bytes of each request.
}

// run prints how many requests got their whole answer.
func (l load) run() {
	limit, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	var answered, begun atomic.Int64
	var clients sync.WaitGroup
	for range l.Clients {
		clients.Go(func() {
			client := &http.Client{Transport: &http.Transport{
				TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
				DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
					return (&net.Dialer{Timeout: 40 * time.Second}).DialContext(ctx, network, l.Address)
				},
			}}
			for begun.Add(1) <= int64(l.Requests) {
				if l.fetch(limit, client) {
					answered.Add(1)
				}
			}
		})
	}
	clients.Wait()
	fmt.Println(answered.Load())
}

func (l load) fetch(limit context.Context, client *http.Client) bool {
	request, _ := http.NewRequestWithContext(limit, "GET", fmt.Sprint(l.URL, "/", l.Down), nil)
	if l.Up > 0 {
		request.Method, request.ContentLength = "POST", l.Up
		request.Body = io.NopCloser(io.LimitReader(zeros{}, l.Up))
	}
	response, err := client.Do(request)
	if err != nil {
		log.Print(err)
		return false
	}
	defer response.Body.Close()
	size, err := io.Copy(io.Discard, response.Body)
	if err != nil || response.StatusCode != http.StatusOK || size != l.Down {
		log.Printf("%s after %d bytes: %v", response.Status, size, err)
		return false
	}
	return true
}
