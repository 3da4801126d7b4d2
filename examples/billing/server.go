package main

import (
	"cmp"
	"context"
	"crypto/subtle"
	"encoding/json"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
)

// serve runs the service and its HTTP server, on ADDR, until a signal comes.
func (b *billing) serve() error {
	service, err := settle.New(b.app, settle.Options{
		DatabaseURL: os.Getenv("DATABASE_URL"), NATSURL: os.Getenv("NATS_URL"), Namespace: os.Getenv("SETTLE_NAMESPACE"), Relay: true,
	})
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	server := &http.Server{Addr: cmp.Or(os.Getenv("ADDR"), "127.0.0.1:8080"), Handler: b.routes(service), ReadHeaderTimeout: 10 * time.Second}
	listenErr := make(chan error, 1)
	go func() {
		listenErr <- server.ListenAndServe()
		stop()
	}()
	if err := errors.Join(service.Run(ctx), server.Close()); err != nil {
		return err
	}
	if err := <-listenErr; !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func (b *billing) routes(service *settle.Service) http.Handler {
	staff := http.NewServeMux()
	staff.Handle("/admin/", service.Console("/admin", staffName))
	staff.HandleFunc("GET /customers/{id}", func(w http.ResponseWriter, r *http.Request) {
		customer, _, err := settle.Read(r.Context(), service, b.customers, r.PathValue("id"))
		answer(w, customer, err)
	})
	staff.HandleFunc("DELETE /customers/{id}", func(w http.ResponseWriter, r *http.Request) {
		erasure, err := service.Forget(r.Context(), "customer", r.PathValue("id"))
		answer(w, erasure, err)
	})

	mux := http.NewServeMux()
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) { answer(w, "ready", service.Ready()) })
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		if staffName(r) == "" {
			w.Header().Set("WWW-Authenticate", `Basic realm="billing"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		staff.ServeHTTP(w, r)
	})
	return mux
}

// staffName stands in for your own sign-in: any name, with the password in STAFF_PASSWORD.
func staffName(r *http.Request) string {
	name, password, _ := r.BasicAuth()
	if password == "" || subtle.ConstantTimeCompare([]byte(password), []byte(os.Getenv("STAFF_PASSWORD"))) != 1 {
		return ""
	}
	return name
}

func answer[T any](w http.ResponseWriter, value T, err error) {
	switch {
	case errors.CodeOf(err) == errors.CodeNotFound:
		w.WriteHeader(http.StatusNotFound)
	case err != nil:
		w.WriteHeader(http.StatusServiceUnavailable)
	default:
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(value) // fails only if the caller has gone
	}
}
