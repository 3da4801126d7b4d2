package rig

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	chunkBytes = 64 << 10
	maxChunks  = 4096 // on their way to one client
	pings      = 21
)

// slowDatabase puts a proxy between the system and PostgreSQL, if the workload asks.
func (r *run) slowDatabase(ctx context.Context) error {
	if r.workload.DatabaseDelay == 0 {
		return nil
	}
	addr, stop, err := startProxy(ctx, r.postgres.Addr(), r.workload.DatabaseDelay)
	if err != nil {
		return err
	}
	r.onExit(stop)
	r.databaseURL = strings.Replace(r.databaseURL, r.postgres.Addr(), addr, 1)

	conn, err := pgconn.Connect(ctx, r.databaseURL)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	trips := make([]time.Duration, pings)
	for i := range trips {
		began := time.Now()
		if err := conn.Ping(ctx); err != nil {
			return err
		}
		trips[i] = time.Since(began)
	}
	slices.Sort(trips)
	r.result.Notes = append(r.result.Notes, fmt.Sprintf("a round trip to PostgreSQL takes %.1f ms", trips[pings/2].Seconds()*1000))
	return nil
}

// startProxy delays the target's answers. Each chunk waits from its own arrival,
// while later ones are read, so the delay does not limit throughput.
func startProxy(ctx context.Context, target string, delay time.Duration) (addr string, stop func() error, err error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", loopback(0))
	if err != nil {
		return "", nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	var links sync.WaitGroup
	links.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			links.Go(func() { link(ctx, client, target, delay) })
		}
	})
	return listener.Addr().String(), func() error {
		defer links.Wait()
		cancel()
		return listener.Close()
	}, nil
}

type chunk struct {
	data []byte
	due  time.Time
}

// link reports no error: the client sees its connection close.
func link(ctx context.Context, client net.Conn, target string, delay time.Duration) {
	defer client.Close()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	defer context.AfterFunc(ctx, func() { client.Close() })()

	var pumps sync.WaitGroup
	defer pumps.Wait()
	chunks := make(chan chunk, maxChunks)
	pumps.Go(func() {
		defer server.Close()
		_, _ = io.Copy(server, client)
	})
	pumps.Go(func() {
		defer client.Close()
		for c := range chunks {
			time.Sleep(time.Until(c.due))
			_, _ = client.Write(c.data)
		}
	})
	defer close(chunks)
	for buffer := make([]byte, chunkBytes); ; {
		n, err := server.Read(buffer)
		if err != nil {
			return
		}
		chunks <- chunk{data: bytes.Clone(buffer[:n]), due: time.Now().Add(delay)}
	}
}
