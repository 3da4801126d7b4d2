package rig

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"
)

const (
	cpuProfile        = "/debug/pprof/profile?seconds=600"
	allocationProfile = "/debug/pprof/allocs"
)

// startProfiles starts a CPU profile of each Go process, if they are wanted, for
// up to the ten minutes that Settle allows.
// Save ends them, and adds a profile of allocations. A profile that cannot be
// had is noted, and spoils no result.
func (r *run) startProfiles(ctx context.Context) (save func()) {
	note := func(p *process, err error) {
		if err != nil {
			r.result.Notes = append(r.result.Notes, fmt.Sprintf("no profile of %s: %v", p.name, err))
		}
	}
	conns := map[*process]*net.TCPConn{}
	for _, p := range r.processes {
		if r.options.Profiles == "" || p.addr == "" {
			continue
		}
		conn, err := requestProfile(ctx, p, cpuProfile)
		note(p, err)
		if err == nil {
			conns[p] = conn
		}
	}
	return func() {
		for p, conn := range conns {
			name := filepath.Join(r.options.Profiles, fmt.Sprintf("%s-%s-%s", r.workload.Name, r.system, p.name))
			note(p, saveProfile(conn, name+".pprof"))
			if conn, err := requestProfile(ctx, p, allocationProfile); err == nil {
				note(p, saveProfile(conn, name+".allocs.pprof"))
			}
		}
	}
}

func requestProfile(ctx context.Context, p *process, path string) (*net.TCPConn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", p.addr)
	if err != nil {
		return nil, err
	}
	if _, err := io.WriteString(conn, "GET "+path+" HTTP/1.0\r\n\r\n"); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn.(*net.TCPConn), nil
}

// saveProfile closes only its own half of the connection. The server then ends
// the profile early and still sends it, so it covers just what was timed.
func saveProfile(conn *net.TCPConn, path string) error {
	defer conn.Close()
	if err := errors.Join(conn.SetDeadline(time.Now().Add(stallLimit)), conn.CloseWrite(), os.MkdirAll(filepath.Dir(path), 0o750)); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the process answered %s", response.Status)
	}
	profile, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	return os.WriteFile(path, profile, 0o600)
}
