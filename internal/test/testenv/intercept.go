package testenv

import (
	"bufio"
	"bytes"
	"net/url"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
)

// A Direction is the way that bytes travel through a [Proxy].
type Direction int

// The directions.
const (
	ToServer Direction = iota
	ToClient
)

// An Action is what a [Proxy] does with a chunk.
type Action int

// The actions.
const (
	Pass      Action = iota // forward it
	Drop                    // lose it, and keep the connection
	CutBefore               // lose it, and close the connection
	CutAfter                // deliver it, and close the connection before any answer
)

// A Hook decides the fate of a chunk, which it must not keep. It is called
// concurrently for different connections and directions, and may block to hold
// the chunk back. A chunk is one protocol message behind [Env.ProxyNATS], and
// otherwise whatever one read returned.
type Hook func(direction Direction, chunk []byte) Action

// Intercept passes every chunk to the hook from now on. Nil ends that.
func (p *Proxy) Intercept(hook Hook) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hook = hook
}

// Once replaces the hook with one that acts on the next chunk that travels in
// the direction and contains the text. The channel is closed when that comes.
func (p *Proxy) Once(direction Direction, text string, action Action) <-chan struct{} {
	var spent atomic.Bool
	hit := make(chan struct{})
	p.Intercept(func(d Direction, chunk []byte) Action {
		if d != direction || !bytes.Contains(chunk, []byte(text)) || spent.Swap(true) {
			return Pass
		}
		close(hit)
		return action
	})
	return hit
}

// ProxyDatabase returns a new proxy to PostgreSQL, and a DATABASE_URL that goes
// through it. The connections in e stay direct.
func (e *Env) ProxyDatabase(t testing.TB) (proxy *Proxy, databaseURL string) {
	t.Helper()
	return proxyURL(t, e.DatabaseURL, splitReads)
}

// ProxyNATS returns a new proxy to NATS, and a NATS_URL that goes through it.
// Its chunks are whole protocol messages, so dropping one loses one delivery.
// The connections in e stay direct.
func (e *Env) ProxyNATS(t testing.TB) (proxy *Proxy, natsURL string) {
	t.Helper()
	return proxyURL(t, e.NATSURL, splitNATS)
}

func proxyURL(t testing.TB, direct string, split bufio.SplitFunc) (*Proxy, string) {
	t.Helper()
	u, err := url.Parse(direct)
	if err != nil {
		t.Fatalf("testenv: %v", err)
	}
	proxy := newProxy(t, u.Host, split)
	u.Host = proxy.Addr()
	return proxy, u.String()
}

func splitReads(data []byte, _ bool) (advance int, chunk []byte, err error) {
	if len(data) == 0 {
		return 0, nil, nil
	}
	return len(data), data, nil
}

// splitNATS yields a control line together with its payload, if it has one.
func splitNATS(data []byte, _ bool) (advance int, chunk []byte, err error) {
	const crlf = "\r\n"
	line, _, found := bytes.Cut(data, []byte(crlf))
	if !found {
		return 0, nil, nil
	}
	size := len(line) + len(crlf)
	if fields := bytes.Fields(line); len(fields) > 0 && slices.Contains([]string{"PUB", "HPUB", "MSG", "HMSG"}, string(fields[0])) {
		payload, err := strconv.Atoi(string(fields[len(fields)-1]))
		if err != nil {
			return 0, nil, err
		}
		size += payload + len(crlf)
	}
	if len(data) < size {
		return 0, nil, nil
	}
	return size, data[:size], nil
}
