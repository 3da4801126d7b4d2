//go:build unix

package faults

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/internal/store/lease"
)

// backlogShares is how many shares of the workload may await an ack before the
// next is sent. It keeps the faults from running ahead of the work.
const backlogShares = 4

// A schedule gives each fault an equal share of the workload, and sends that
// share when the fault is ready to strike. So on a machine of any speed, every
// fault meets commands in flight, and more arrive after it.
type schedule struct {
	rig     *rig
	work    *workload
	waiting []*fault
	overlap int
	log     func(format string, args ...any)

	operate chan struct{} // asks for a round of the operator's work

	mu     sync.Mutex
	active []*fault
}

func (s *schedule) run(ctx context.Context) error {
	// A transfer to an account that is not open yet would be retried, and the
	// checker could not tell that from an attempt spent on a fault.
	opens, steps := s.work.steps[:s.work.accounts], s.work.steps[s.work.accounts:]
	s.rig.probes = s.work.commands[:s.work.accounts]
	if err := s.rig.producer.send(ctx, opens); err != nil {
		return err
	}
	if err := s.rig.awaitQuiet(ctx); err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	s.operate = make(chan struct{}, 1)
	group.Go(func() error { return s.rig.operate(ctx, s.operate) })
	group.Go(func() error {
		defer close(s.operate)
		// The last share shows that all is well after the last fault has struck.
		for shares := len(s.waiting) + 1; shares > 0; shares-- {
			size := len(steps) / shares
			if err := s.share(ctx, group, steps[:size]); err != nil {
				return err
			}
			steps = steps[size:]
		}
		return nil
	})
	return group.Wait()
}

// share sends the first third of the steps, and the rest while a fault takes aim.
func (s *schedule) share(ctx context.Context, group *errgroup.Group, steps []int) error {
	if err := s.rig.awaitBacklog(ctx, backlogShares*len(steps)); err != nil {
		return err
	}
	if len(s.waiting) == 0 {
		return s.rig.producer.send(ctx, steps)
	}
	f, err := s.admit(ctx)
	if err != nil {
		return err
	}
	if f.prepare != nil {
		f.noteUpset()
		if err := f.prepare(ctx, s.rig, f); err != nil {
			return fmt.Errorf("%s: %w", f.name, err)
		}
	}
	select {
	case s.operate <- struct{}{}:
	default:
	}
	if err := s.rig.producer.send(ctx, steps[:len(steps)/3]); err != nil {
		return err
	}
	hit := make(chan struct{})
	f.onHit = func() { f.noteUpset(); close(hit) }
	f.moveTo = func(ctx context.Context, p *program) error { return s.move(ctx, f, p) }
	group.Go(func() error { return s.inject(ctx, f) })
	if err := s.sendDuring(ctx, f, steps[len(steps)/3:]); err != nil {
		return err
	}
	select {
	case <-hit:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	target := f.victim.name
	if f.role == "" {
		target = "server"
	}
	s.log("%s  %-32s %-11s %d sent, %d faults to go", f.at.Format(time.TimeOnly+".000"), f.name, target, s.rig.producer.distinct.Load(), len(s.waiting))
	return nil
}

// sendDuring gives a lasting fault a small part of what is left at a time, so that the steps outlast it on a slow machine too.
func (s *schedule) sendDuring(ctx context.Context, f *fault, steps []int) error {
	const parts = 100
	for f.lasting && len(steps) > 0 && s.isActive(f) {
		part := steps[:1+len(steps)/parts]
		if err := errors.Join(s.rig.producer.send(ctx, part), sleep(ctx, pollInterval)); err != nil {
			return err
		}
		steps = steps[len(part):]
	}
	return s.rig.producer.send(ctx, steps)
}

func (s *schedule) isActive(f *fault) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Contains(s.active, f)
}

func (s *schedule) inject(ctx context.Context, f *fault) error {
	err := f.victim.alive()
	if err == nil {
		err = f.inject(ctx, s.rig, f)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", f.name, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	f.mended = time.Now()
	f.noteUpset()
	s.active = slices.DeleteFunc(s.active, func(other *fault) bool { return other == f })
	return nil
}

// admit waits until one of the next few faults can run beside the active ones.
func (s *schedule) admit(ctx context.Context) (*fault, error) {
	for {
		if f := s.claim(); f != nil {
			if f.role == lease.RoleRelay {
				return f, s.chooseRelay(ctx, f)
			}
			return f, nil
		}
		if err := sleep(ctx, pollInterval); err != nil {
			return nil, err
		}
	}
}

func (s *schedule) claim() *fault {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.active) >= s.overlap {
		return nil
	}
	for i, f := range s.waiting[:min(len(kinds), len(s.waiting))] {
		if f.lane != "" && slices.ContainsFunc(s.active, func(other *fault) bool { return other.lane == f.lane }) {
			continue
		}
		// A fault of a server needs a consumer too, whose traffic it aims by.
		if f.role != lease.RoleRelay {
			if f.victim = s.freeConsumer(f.consumer); f.victim == nil {
				continue
			}
			f.claimed = f.victim
		}
		s.waiting, s.active = slices.Delete(s.waiting, i, i+1), append(s.active, f)
		return f
	}
	return nil
}

func (s *schedule) freeConsumer(preferred int) *program {
	for i := range consumers {
		p := s.rig.programs[lease.RoleConsumer][(preferred+i)%consumers]
		if !slices.ContainsFunc(s.active, func(f *fault) bool { return f.claimed == p }) {
			return p
		}
	}
	return nil
}

// move gives a fault another consumer in place of the one that it had. The claim
// comes first, so that no new fault takes the consumer during the wait for it.
func (s *schedule) move(ctx context.Context, f *fault, p *program) error {
	for {
		s.mu.Lock()
		f.claimed = p
		busy := slices.ContainsFunc(s.active, func(other *fault) bool { return other != f && other.claimed == p })
		s.mu.Unlock()
		if !busy {
			return nil
		}
		if err := sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
}

// chooseRelay makes the relay that holds the lease the victim.
func (s *schedule) chooseRelay(ctx context.Context, f *fault) error {
	return await(ctx, "a relay to hold the lease", func(ctx context.Context) (err error) {
		for _, p := range s.rig.programs[lease.RoleRelay] {
			err = s.rig.pool.QueryRow(ctx, `SELECT FROM settle.leases l JOIN settle.members m ON m.id = l.owner WHERE `+isProcess, p.pid).Scan()
			if err == nil {
				f.victim = p
				break
			}
		}
		return err
	})
}
