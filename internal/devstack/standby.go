package devstack

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// Follow throws the server's data away, and starts it again at the same address as
// a streaming standby of primary. It needs an installed PostgreSQL, for pg_basebackup.
func (p *Postgres) Follow(ctx context.Context, primary *Postgres) error {
	if err := p.Crash(); err != nil {
		return err
	}
	if err := p.copyFrom(ctx, primary); err != nil {
		return fmt.Errorf("copy PostgreSQL from %s: %w", primary.Addr(), err)
	}
	return p.Restart(ctx)
}

func (p *Postgres) copyFrom(ctx context.Context, primary *Postgres) error {
	dir, err := p.lock(ctx)
	if err != nil {
		return err
	}
	defer dir.Close()
	if p.password != primary.password { // URL may be reading it, and it changes only the first time
		p.password = primary.password
	}
	if err := errors.Join(os.RemoveAll(dir.path(dataName)), os.WriteFile(dir.path(passwordName), []byte(p.password), 0o600)); err != nil {
		return err
	}
	log, err := openLog(dir.path(logName))
	if err != nil {
		return err
	}
	defer log.Close()
	backup, err := dir.start(log, filepath.Join(p.bin, "pg_basebackup"),
		"--dbname", primary.URL(), "--pgdata", dir.childPath(dataName), "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest")
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return errors.Join(ctx.Err(), backup.Stop(syscall.SIGTERM))
	case <-backup.Done():
	}
	if err := backup.Wait(); err != nil {
		return fmt.Errorf("pg_basebackup: %w: %w", err, log.failure())
	}
	return nil
}
