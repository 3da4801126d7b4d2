// Package devstack runs a private PostgreSQL and a private NATS server on
// loopback, for the dev command and for tests. No server outlives the process
// that started it, however that process ends.
package devstack

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/settle/settle/internal/base/wait"
)

const (
	host = "127.0.0.1"

	// Free ports are picked below the range that kernels give to outgoing
	// connections, so that a stopped server finds its port free again.
	firstPort, lastPort = 10000, 32000
	portAttempts        = 50

	pollInterval = 10 * time.Millisecond
	stopTimeout  = 30 * time.Second // for a clean shutdown, before force
	lockTimeout  = 5 * time.Second  // for the last run's processes to be gone
	logTailLines = 10
)

// ErrInUse means that a running server has the data directory.
var ErrInUse = errors.New("in use by a running server")

var errPortTaken = errors.New("the port is taken")

func address(port int) string { return net.JoinHostPort(host, strconv.Itoa(port)) }

// FreePort returns a loopback port on which nothing listened a moment ago, and that no other caller gets.
func FreePort(ctx context.Context) (int, error) {
	return onFreePort(ctx, 0, func(int) error { return nil })
}

// onFreePort calls start with the preferred port, or with others for as long as
// they turn out to be taken. It returns the port that it tried last.
func onFreePort(ctx context.Context, preferred int, start func(port int) error) (int, error) {
	if preferred < 0 || preferred > 65535 {
		return 0, fmt.Errorf("port %d is not between 0 and 65535", preferred)
	}
	for attempt := range portAttempts {
		port := preferred
		if attempt > 0 || port == 0 {
			port = firstPort + rand.IntN(lastPort-firstPort)
			if !reserve(ctx, port) {
				continue
			}
		}
		if !canListen(ctx, port) {
			continue
		}
		if err := start(port); !errors.Is(err, errPortTaken) {
			return port, err
		}
	}
	return 0, fmt.Errorf("found no free port on %s in %d attempts", host, portAttempts)
}

// reservations has a UDP socket for each port that this process has picked.
var reservations sync.Map

// reserve keeps every other caller, in any process, from picking a port whose server
// has yet to start or is stopped. It holds the UDP port of that number until the process ends.
func reserve(ctx context.Context, port int) bool {
	socket, err := new(net.ListenConfig).ListenPacket(ctx, "udp", address(port))
	if err == nil {
		reservations.Store(port, socket)
	}
	return err == nil
}

func canListen(ctx context.Context, port int) bool {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address(port))
	return err == nil && listener.Close() == nil
}

// poll calls check until it reports that it is done, or fails.
func poll(ctx context.Context, check func() (done bool, err error)) error {
	for {
		if done, err := check(); done || err != nil {
			return err
		}
		wait.Sleep(ctx, pollInterval, nil)
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

// lockDir opens a directory and locks it. The lock lasts until the file is
// closed, here and in every process that inherited it.
func lockDir(ctx context.Context, path string) (*os.File, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	deadline := time.Now().Add(lockTimeout)
	err = poll(ctx, func() (bool, error) {
		locked, err := tryLock(dir)
		if !locked && err == nil && time.Now().After(deadline) {
			err = fmt.Errorf("%s is %w: stop that one, or choose another directory", path, ErrInUse)
		}
		return locked, err
	})
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

// A serverLog is the part of a log file that one run of a server writes.
type serverLog struct {
	*os.File
	start int64
}

func openLog(path string) (serverLog, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return serverLog{}, err
	}
	info, err := file.Stat()
	if err != nil {
		return serverLog{}, errors.Join(err, file.Close())
	}
	return serverLog{File: file, start: info.Size()}, nil
}

func (l serverLog) text() string {
	all, _ := os.ReadFile(l.Name()) // an unreadable log reads as empty
	return string(all[min(l.start, int64(len(all))):])
}

// failure quotes the end of the log, to say why the server did not start.
func (l serverLog) failure() error {
	text := strings.TrimSpace(l.text())
	if strings.Contains(strings.ToLower(text), "address already in use") {
		return errPortTaken
	}
	lines := strings.Split(text, "\n")
	return fmt.Errorf("%s ends with:\n%s", l.Name(), strings.Join(lines[max(0, len(lines)-logTailLines):], "\n"))
}
