package console

import (
	"net/http"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/erasure"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/store/postgres"
)

func (c *Console) postForget(r *http.Request) (erasure.Report, error) {
	options, err := decode[struct {
		DryRun bool `json:"dry_run"`
		Yes    bool `json:"yes"`
	}](r)
	if err == nil && !options.DryRun && !options.Yes {
		err = errors.Invalid(`an erasure cannot be undone: send {"dry_run": true} to see what it would blank, or {"yes": true}`)
	}
	if err != nil {
		return erasure.Report{}, err
	}
	config := c.config
	eraser := erasure.Eraser{Namespace: config.Namespace, Pool: config.Pool, NATS: config.NATS, API: config.API, Registry: config.Registry, Build: config.Build}
	report, err := eraser.ForgetOne(r.Context(), event.StreamID{Aggregate: r.PathValue("aggregate"), ID: r.PathValue("id")}, actorOf(r), options.DryRun)
	if errors.CodeOf(err) == errors.CodeUnauthorized {
		err = respond.Problemf(http.StatusForbidden, "%v", err)
	}
	return report, err
}

type erasureList struct {
	Erasures []erasure.Record `json:"erasures"`
}

func (c *Console) getErasures(r *http.Request) (erasureList, error) {
	records, err := erasure.Records(r.Context(), c.config.Pool, postgres.Schema(c.config.Namespace))
	return erasureList{records}, err
}
