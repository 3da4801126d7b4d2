package console

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/console/ingress"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/subscription"
)

const (
	// maxWaiting is how many requests may wait for a read model at once.
	maxWaiting = 1024

	// minModelWait leaves time to ask PostgreSQL once, however short a wait is asked for.
	minModelWait = time.Second
)

type projectionList struct {
	Projections []subscription.Status `json:"projections"`
}

func (c *Console) getProjections(r *http.Request) (projectionList, error) {
	statuses, err := subscription.Store{Pool: c.config.Pool, Schema: c.history.Schema, Registry: c.config.Registry}.List(r.Context())
	return projectionList{statuses}, err
}

type modelWait struct {
	Reached bool `json:"reached"`
}

// waitForModel answers once a read model has the events of the verdict in the body.
// It counts among the requests that use the pool only while it asks PostgreSQL.
func (c *Console) waitForModel(w http.ResponseWriter, r *http.Request) {
	switch err := c.awaitVerdict(w, r); {
	case err == nil:
		respond.JSON(w, http.StatusOK, modelWait{Reached: true})
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		respond.JSON(w, http.StatusAccepted, modelWait{})
	case errors.CodeOf(err) == errors.CodeLockPoisoned:
		c.fail(w, r, respond.Problemf(http.StatusConflict, "%v", err))
	default:
		c.fail(w, r, err)
	}
}

func (c *Console) awaitVerdict(w http.ResponseWriter, r *http.Request) error {
	timeout, err := ingress.ParseWait(cmp.Or(r.URL.Query().Get("wait"), "10s"))
	if err := cmp.Or(checkQuery(r, []string{"wait"}), err); err != nil {
		return err
	}
	select {
	case c.waiting <- struct{}{}:
		defer func() { <-c.waiting }()
	default:
		return respond.Problemf(http.StatusServiceUnavailable, "too many requests are waiting for read models")
	}
	verdict, err := limited(c, w, r, decode[client.Verdict])
	if err != nil {
		return err
	}
	for i := range verdict.Events {
		verdict.Events[i].Data = nil // it may be large, and the wait long
	}
	ctx, cancel := context.WithTimeout(r.Context(), max(timeout, minModelWait))
	defer cancel()
	return subscription.Waiter{DB: c.config.Pool, Schema: c.history.Schema, Slots: c.working}.Wait(ctx, r.PathValue("name"), verdict)
}
