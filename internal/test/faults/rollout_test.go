//go:build unix

package faults

import (
	"context"
	"errors"
	"math"
	"slices"
	"syscall"

	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/test/testenv"
)

const firstRelease = "first"

// rollOut moves every consumer to another release.
func rollOut(ctx context.Context, r *rig, f *fault) error {
	f.atWork = f.victim.aim(database, testenv.Pass, f.struck)
	r.release = r.otherRelease(f)
	return r.deploy(ctx, f, r.programs[lease.RoleConsumer], r.release)
}

// rollBack moves some or all consumers to another release, and then back.
func rollBack(ctx context.Context, r *rig, f *fault) error {
	f.atWork = f.victim.aim(database, testenv.Pass, f.struck)
	reached := r.programs[lease.RoleConsumer][:f.reach]
	if err := r.deploy(ctx, f, reached, r.otherRelease(f)); err != nil {
		return err
	}
	return r.deploy(ctx, f, reached, r.release)
}

func (r *rig) otherRelease(f *fault) string {
	others := slices.DeleteFunc(check.Releases(), func(release string) bool { return release == r.release })
	return others[f.release]
}

// deploy replaces consumers one at a time, as the chart does: an old process is
// stopped only when the new one is ready.
func (r *rig) deploy(ctx context.Context, f *fault, programs []*program, release string) error {
	for _, p := range programs {
		if err := f.moveTo(ctx, p); err != nil {
			return err
		}
		if err := p.alive(); err != nil {
			return err
		}
		old := *p
		p.release = release
		err := p.start()
		if err == nil {
			err = r.whileGaining(ctx, p, p.awaitReady)
		}
		if err == nil {
			err = old.alive()
		}
		if err != nil {
			return errors.Join(err, old.process.Stop(syscall.SIGKILL))
		}
		old.process.Signal(syscall.SIGTERM)
		if err := errors.Join(old.awaitEnd(syscall.SIGTERM), r.trySample(ctx)); err != nil {
			return err
		}
	}
	if len(programs) < consumers && release != r.release {
		return nil // the old tables go on serving
	}
	return r.whileGaining(ctx, programs[0], func(ctx context.Context) error { return r.awaitSwap(ctx, programs[0]) })
}

// whileGaining repeats a wait that has timed out, for as long as a consumer's new tables gain on the log.
func (r *rig) whileGaining(ctx context.Context, p *program, wait func(context.Context) error) error {
	for wasBehind := int64(math.MaxInt64); ; {
		failure := wait(ctx)
		if failure == nil {
			return nil
		}
		var behind int64
		err := await(ctx, "the place of the new tables", func(ctx context.Context) error {
			return r.pool.QueryRow(ctx, `
				SELECT coalesce((SELECT max(last_position) FROM settle.event_log) - min(c.position), 0) FROM settle.members m, settle.model_copies c
				WHERE NOT c.live AND c.fingerprint = m.catalog ->> ('subscriber ' || c.name) AND `+isProcess, p.pid).Scan(&behind)
		})
		if err != nil || behind >= wasBehind {
			return failure
		}
		wasBehind = behind
	}
}

// awaitSwap waits until Settle says that a consumer's tables are live, and takes a
// sample that must bear this out.
func (r *rig) awaitSwap(ctx context.Context, p *program) error {
	return await(ctx, "the tables of the release "+p.release+" to go live", func(ctx context.Context) error {
		err := r.pool.QueryRow(ctx, `
			SELECT FROM settle.members m, settle.model_copies c WHERE c.live AND `+isProcess+`
			HAVING bool_and(c.fingerprint = m.catalog ->> ('subscriber ' || c.name))`, p.pid).Scan()
		if err != nil {
			return err
		}
		return r.sample(ctx, p.release)
	})
}
