package rig

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/pprof"
	"os"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/nats-io/nats.go"

	"github.com/settle/settle/bench/internal/floor"
	"github.com/settle/settle/bench/internal/peer"
	"github.com/settle/settle/internal/server/heaproom"
	"github.com/settle/settle/internal/wire"
)

const childVariable = "SETTLE_BENCH_CHILD"

type childSpec struct {
	Peer *peer.Tuning `json:"peer"` // nil for the floor
}

// ServeIfChild must come first in main. In a process that a Rig has started to
// be the peer or the floor, it never returns.
func ServeIfChild() {
	if spec := os.Getenv(childVariable); spec != "" {
		slog.Error("stopped", "error", serve(context.Background(), spec))
		os.Exit(1)
	}
}

func serve(ctx context.Context, encoded string) error {
	var spec childSpec
	if err := json.Unmarshal([]byte(encoded), &spec); err != nil {
		return err
	}
	heaproom.Keep() // as Settle's programs do
	var ready atomic.Bool
	mux := http.NewServeMux()
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.Handle(allocationProfile, pprof.Handler("allocs"))
	mux.HandleFunc("/readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !ready.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	server := &http.Server{Addr: os.Getenv("SETTLE_OPS_ADDR"), Handler: mux, ReadHeaderTimeout: stallLimit}
	defer server.Close()
	go func() { slog.Error("not serving HTTP", "error", server.ListenAndServe()) }()

	conn, err := nats.Connect(os.Getenv("NATS_URL"))
	if err != nil {
		return err
	}
	defer conn.Close()
	url := os.Getenv("DATABASE_URL")
	if spec.Peer != nil {
		// Like Settle, the peer is kept from scanning an outbox that was empty when its query was planned.
		url += fmt.Sprintf("&pool_min_conns=%[1]d&pool_max_conns=%[1]d&enable_seqscan=off&jit=off", spec.Peer.Conns())
	}
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return err
	}
	namespace := wire.Namespace(os.Getenv("SETTLE_NAMESPACE"))
	if spec.Peer == nil {
		return floor.Run(ctx, namespace, pool, conn)
	}
	return peer.Run(ctx, namespace, pool, conn, *spec.Peer, func() { ready.Store(true) })
}
