//go:build !unix

package devstack

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
)

// Here only the embedded NATS server works, and its directory is not locked.

func startWatchdog(*exec.Cmd, syscall.Signal) (stopWatchdog func(), err error) {
	return nil, errors.New("private servers need Linux, macOS or WSL: set DATABASE_URL to a PostgreSQL of your own")
}

func tryLock(*os.File) (bool, error) { return true, nil }

type account struct{}

func serverAccount() *account { return nil }

func (*account) run(*exec.Cmd) {}

func (*account) own(string) error { return nil }
