package testenv

import (
	"bufio"
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"time"
)

// maxChunk exceeds the largest message that a NATS server in a test accepts.
const maxChunk = 16 << 20

// A Proxy forwards loopback TCP connections to a server, and breaks them on
// request. Its methods are safe for concurrent use.
type Proxy struct {
	listener net.Listener
	target   string
	split    bufio.SplitFunc
	running  sync.WaitGroup

	mu       sync.Mutex
	links    map[*link]struct{}
	refusing bool
	resumed  chan struct{} // nil unless stalled
	delay    time.Duration
	hook     Hook
}

// A link is a client's connection and the one made for it to the server.
type link struct {
	client, server net.Conn
	closed         chan struct{}
	close          func()
}

// NewProxy returns a proxy to addr, which is closed when the test ends.
func NewProxy(t testing.TB, addr string) *Proxy {
	t.Helper()
	return newProxy(t, addr, splitReads)
}

func newProxy(t testing.TB, addr string, split bufio.SplitFunc) *Proxy {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatalf("testenv: %v", err)
	}
	p := &Proxy{listener: listener, target: addr, split: split, links: map[*link]struct{}{}}
	p.running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.running.Go(func() { p.serve(client) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		p.Refuse()
		p.running.Wait()
	})
	return p
}

// Addr returns the host and port that clients connect to.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Cut closes every open connection. Clients may connect again at once.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.close()
	}
}

// Refuse closes every open connection, and each new one until [Proxy.Resume].
func (p *Proxy) Refuse() {
	p.mu.Lock()
	p.refusing = true
	p.mu.Unlock()
	p.Cut()
}

// Stall holds back all traffic until [Proxy.Resume], as a dead link does: no
// byte is lost, and neither side learns that the other has hung up.
func (p *Proxy) Stall() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.resumed == nil {
		p.resumed = make(chan struct{})
	}
}

// Resume undoes [Proxy.Refuse] and [Proxy.Stall].
func (p *Proxy) Resume() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = false
	if p.resumed != nil {
		close(p.resumed)
		p.resumed = nil
	}
}

// Delay makes each chunk wait for d, in both directions. Zero ends that.
func (p *Proxy) Delay(d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.delay = d
}

func (p *Proxy) serve(client net.Conn) {
	server, err := new(net.Dialer).DialContext(context.Background(), "tcp", p.target)
	if err != nil {
		_ = client.Close()
		return
	}
	l := &link{client: client, server: server, closed: make(chan struct{})}
	l.close = sync.OnceFunc(func() {
		close(l.closed)
		_, _ = client.Close(), server.Close()
	})
	defer l.close()

	p.mu.Lock()
	refusing := p.refusing
	p.links[l] = struct{}{}
	p.mu.Unlock()
	if !refusing {
		var pumps sync.WaitGroup
		pumps.Go(func() { p.pump(l, ToServer, client, server) })
		pumps.Go(func() { p.pump(l, ToClient, server, client) })
		pumps.Wait()
	}
	p.mu.Lock()
	delete(p.links, l)
	p.mu.Unlock()
}

// pump forwards one direction of a link. It ends by half-closing, and reads on
// after a failed write, because closing a socket with unread data resets it, and
// the peer could then lose bytes that a test counts on its getting.
func (p *Proxy) pump(l *link, direction Direction, from, to net.Conn) {
	chunks := bufio.NewScanner(from)
	chunks.Buffer(make([]byte, 64<<10), maxChunk)
	chunks.Split(p.split)
	for chunks.Scan() {
		action := p.hold(l)(direction, chunks.Bytes())
		if action == CutBefore {
			l.close()
			return
		}
		if action == CutAfter {
			_ = from.Close() // first, so that no answer gets through
		}
		if action != Drop {
			_, _ = to.Write(chunks.Bytes())
		}
		if action == CutAfter {
			break
		}
	}
	p.hold(l)
	if tcp, ok := to.(*net.TCPConn); ok {
		_ = tcp.CloseWrite()
	}
	_, _ = io.Copy(io.Discard, from)
}

// hold waits out a stall and a delay, and returns the hook that applies then.
func (p *Proxy) hold(l *link) Hook {
	p.mu.Lock()
	resumed, delay := p.resumed, p.delay
	p.mu.Unlock()
	if resumed != nil {
		select {
		case <-resumed:
		case <-l.closed:
		}
	}
	if delay > 0 {
		select {
		case <-time.After(delay):
		case <-l.closed:
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.hook == nil {
		return func(Direction, []byte) Action { return Pass }
	}
	return p.hook
}
