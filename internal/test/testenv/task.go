package testenv

import (
	"context"
	"sync"
	"testing"
)

// A Task is a function that runs beside a test, such as a service's Run.
type Task struct {
	Ended <-chan struct{} // closed once the function has returned

	cancel context.CancelFunc
	err    error
}

// Go starts a task, which is stopped when the test ends. Tasks stop in reverse
// order, each while those that were started before it still run.
func Go(t testing.TB, run func(context.Context) error) *Task {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	task := &Task{Ended: ended, cancel: cancel}
	go func() {
		defer close(ended)
		task.err = run(ctx)
	}()
	t.Cleanup(func() { _ = task.Stop() })
	return task
}

// Stop cancels the task's context, waits for the task, and returns its error.
// It may be called more than once.
func (task *Task) Stop() error {
	task.cancel()
	<-task.Ended
	return task.err
}

// Serve is [Go] for a task whose error fails the test.
func Serve(t testing.TB, run func(context.Context) error) (stop func()) {
	task := Go(t, run)
	stop = sync.OnceFunc(func() {
		if err := task.Stop(); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	return stop
}
