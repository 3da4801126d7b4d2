//go:build unix

package devstack

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"syscall"
)

// startWatchdog puts cmd in the process group of a watchdog: a shell that signals its
// group when its standard input closes. We hold the other end of that pipe, and
// the kernel closes it however we end. Unlike a parent-death signal, this works
// beyond Linux and is not tied to the thread that started the child.
func startWatchdog(cmd *exec.Cmd, orphan syscall.Signal) (stopWatchdog func(), err error) {
	script := fmt.Sprintf("read _; kill -%d 0", orphan)
	if orphan != syscall.SIGKILL {
		script = fmt.Sprintf("trap '' %d; %s", orphan, script)
	}
	watchdog := exec.Command("/bin/sh", "-c", script) //nolint:noctx // it lives as long as cmd
	watchdog.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if _, err := watchdog.StdinPipe(); err != nil {
		return nil, err
	}
	if err := watchdog.Start(); err != nil {
		return nil, err
	}
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid, cmd.SysProcAttr.Pgid = true, watchdog.Process.Pid
	return func() {
		_ = watchdog.Process.Kill() // fails only if it is gone
		_ = watchdog.Wait()         // reports the kill
	}, nil
}

func tryLock(file *os.File) (bool, error) {
	err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return false, nil
	}
	return err == nil, err
}

// An account is the user that PostgreSQL runs as, since it refuses to run as
// root. A nil account is our own user.
type account syscall.Credential

// nobody is the conventional unprivileged id, which images that lack the user
// still leave free.
const nobody = 65534

func serverAccount() *account {
	if os.Geteuid() != 0 {
		return nil
	}
	for _, name := range []string{"postgres", "nobody"} {
		found, err := user.Lookup(name)
		if err != nil {
			continue
		}
		uid, uidErr := strconv.ParseUint(found.Uid, 10, 32)
		gid, gidErr := strconv.ParseUint(found.Gid, 10, 32)
		if uidErr == nil && gidErr == nil && uid != 0 {
			return &account{Uid: uint32(uid), Gid: uint32(gid)}
		}
	}
	return &account{Uid: nobody, Gid: nobody}
}

func (a *account) run(cmd *exec.Cmd) {
	if a != nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: (*syscall.Credential)(a)}
	}
}

func (a *account) own(path string) error {
	if a == nil {
		return nil
	}
	return os.Lchown(path, int(a.Uid), int(a.Gid))
}
