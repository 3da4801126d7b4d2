//go:build unix

package faults

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/settle/settle/internal/devstack"
	"github.com/settle/settle/internal/test/testenv"
)

// store returns the directory of a node's streams, and that of their earlier copy.
func (r *rig) store(node string) (live, earlier string) {
	return filepath.Join(r.dir, node, "jetstream"), filepath.Join(r.dir, node, "earlier")
}

func (r *rig) eachNode(do func(name string, node *devstack.NATS) error) error {
	var group errgroup.Group
	for name, node := range r.nodes {
		group.Go(func() error { return do(name, node) })
	}
	return group.Wait()
}

func (r *rig) crashNATS() error {
	return r.eachNode(func(_ string, node *devstack.NATS) error { return node.Crash() })
}

// copyStores stops the cluster for as long as it takes to copy each node's store.
func copyStores(ctx context.Context, r *rig, f *fault) error {
	if err := r.crashNATS(); err != nil {
		return err
	}
	err := r.eachNode(func(name string, node *devstack.NATS) error {
		live, earlier := r.store(name)
		return errors.Join(os.CopyFS(earlier, os.DirFS(live)), node.Restart(ctx))
	})
	if err != nil {
		return err
	}
	if err := r.awaitReplicas(ctx); err != nil {
		return err
	}
	return await(ctx, "the end of the copy", func(ctx context.Context) error {
		info, err := r.streamInfo(ctx, namespace.EventStream())
		if err == nil {
			f.keptUntil, f.keptEvents = time.Now(), info.State.LastSeq
		}
		return err
	})
}

// loseTail takes every node back to what copyStores saved, as a power cut would.
func loseTail(ctx context.Context, r *rig, f *fault) error {
	return r.loseData(ctx, f, func(live, earlier string) error { return errors.Join(os.RemoveAll(live), os.Rename(earlier, live)) })
}

// loseStore brings every node back with an empty disk.
func loseStore(ctx context.Context, r *rig, f *fault) error {
	return r.loseData(ctx, f, func(live, _ string) error { return os.RemoveAll(live) })
}

// loseData waits until there are events to lose, and counts the least that is lost.
func (r *rig) loseData(ctx context.Context, f *fault, damage func(live, earlier string) error) error {
	err := r.awaitZero(ctx, "an event to lose", func(ctx context.Context) (int64, error) {
		info, err := r.streamInfo(ctx, namespace.EventStream())
		if err != nil {
			return 0, err
		}
		f.lostEvents = int64(info.State.LastSeq) - int64(f.keptEvents)
		return 1 - f.lostEvents, nil
	})
	if err != nil {
		return err
	}
	f.atWork = f.victim.aim(natsServer, testenv.Pass, f.struck)
	if err := r.crashNATS(); err != nil {
		return err
	}
	err = await(ctx, "the count of obligations", func(ctx context.Context) error {
		return r.pool.QueryRow(ctx, `SELECT count(*) FROM settle.obligations WHERE sequence IS NOT NULL AND created_at > $1`, f.keptUntil).Scan(&f.lostOwed)
	})
	if err != nil {
		return err
	}
	err = r.producer.resendAfter(ctx, func() error {
		defer r.losses.Add(1)
		return r.eachNode(func(name string, node *devstack.NATS) error {
			return errors.Join(damage(r.store(name)), node.Restart(ctx))
		})
	})
	if err != nil {
		return err
	}
	return r.awaitReplicas(ctx)
}
