package console

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"slices"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/replay"
	"github.com/settle/settle/internal/admin/trace"
	"github.com/settle/settle/internal/base/newerr"
	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/store/postgres"
)

// How many results a replay answers with. Its totals cover everything.
const (
	defaultReplayResults = 100
	maxReplayResults     = 1000
)

type replayRequest struct {
	replay.Selection
	replay.Options
	Since timespec.Instant `json:"since"`
	Until timespec.Instant `json:"until"`
	Limit int              `json:"limit"`
}

func (c *Console) postReplay(r *http.Request) (*replay.Report, error) {
	request, err := decode[replayRequest](r)
	if err != nil {
		return nil, err
	}
	request.Selection.Since, request.Selection.Until = request.Since.At, request.Until.At
	return c.replay(r.Context(), request)
}

func (c *Console) replay(ctx context.Context, request replayRequest) (*replay.Report, error) {
	if request.Limit < 0 || request.Limit > maxReplayResults {
		return nil, errors.Invalid("limit must be from 1 to %d", maxReplayResults)
	}
	request.HandlerTimeout = c.config.HandlerTimeout
	replayer, err := replay.New(c.config.Registry, c.config.Build, request.Options)
	if err := cmp.Or(err, request.Validate()); err != nil {
		return nil, newerr.Handler(errors.CodeInvalid, err)
	}
	oneCommand := request.AggregateID != "" && request.CommandID != ""
	if !oneCommand { // a range takes memory and cores that the consumer needs too
		select {
		case c.replaying <- struct{}{}:
			defer func() { <-c.replaying }()
		default:
			return nil, respond.Problemf(http.StatusServiceUnavailable, "another replay is running on this replica")
		}
	}
	source := replay.NewDatabase(c.config.Pool, postgres.Schema(c.config.Namespace))
	report, err := replayer.Collect(ctx, source, request.Selection, cmp.Or(request.Limit, defaultReplayResults))
	if err == nil && report.Total == 0 && request.CommandID != "" {
		return nil, respond.Problemf(http.StatusNotFound, "the journal has no decision on command %.300q", request.CommandID)
	}
	return report, err
}

type replayPage struct {
	*replay.Report
	Stream    event.StreamID
	CommandID string
	Chosen    int // the decision whose button was pressed, which comes first; 0 for none
}

// replayPage takes its values escaped, since a browser rewrites line ends in a form's fields.
func (c *Console) replayPage(r *http.Request) (v view, err error) {
	var page replayPage
	for name, into := range map[string]*string{"aggregate": &page.Stream.Aggregate, "id": &page.Stream.ID, "command_id": &page.CommandID} {
		*into, err = url.QueryUnescape(r.PostFormValue(name))
		if err != nil || *into == "" {
			return v, errors.Invalid("the form's %s is missing or damaged", name)
		}
	}
	chosen, err := integer(r, "n", 0)
	if err != nil {
		return v, err
	}
	page.Report, err = c.replay(r.Context(), replayRequest{
		Selection: replay.Selection{Aggregate: page.Stream.Aggregate, AggregateID: page.Stream.ID, CommandID: page.CommandID},
		Limit:     maxReplayResults,
	})
	if err != nil {
		return v, err
	}
	page.Chosen = int(chosen)
	for i, result := range page.Results {
		if result.N == page.Chosen {
			page.Results = slices.Insert(slices.Delete(page.Results, i, i+1), 0, result)
			break
		}
	}
	return view{template: "replay", Title: "Replay", Section: "aggregates", Data: page}, nil
}

// Ref traces the command that was replayed.
func (p replayPage) Ref() trace.Ref { return trace.Ref{ID: p.CommandID, In: p.Stream} }
