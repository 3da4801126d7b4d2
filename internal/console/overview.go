package console

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/status"
	"github.com/settle/settle/internal/store/lease"
	"github.com/settle/settle/internal/subscription"
)

const (
	overviewCauses  = 4
	overviewTimeout = 8 * time.Second // less than the page's script waits
)

func (c *Console) getStatus(r *http.Request) (status.Report, error) {
	return status.Read(r.Context(), c.config.Pool, c.js, c.config.Namespace)
}

type trafficList struct {
	Points []trafficPoint `json:"points"`
}

func (c *Console) getTraffic(*http.Request) (trafficList, error) {
	return trafficList{c.meter.Points()}, nil
}

func (c *Console) pause(r *http.Request) (status.HoldChange, error) {
	change, err := status.Pause(r.Context(), c.config.Pool, c.config.Namespace, r.PathValue("name"), actorOf(r))
	return c.noteHold(r, change), err
}

func (c *Console) resume(r *http.Request) (status.HoldChange, error) {
	change, err := status.Resume(r.Context(), c.config.Pool, c.config.Namespace, r.PathValue("name"))
	return c.noteHold(r, change), err
}

func (c *Console) noteHold(r *http.Request, change status.HoldChange) status.HoldChange {
	c.summary.forget()
	if change.Changed {
		c.config.Logger.Info("an operator has paused or resumed the service", "subscription", change.Name, "paused", change.Paused, "actor", actorOf(r))
	}
	return change
}

func thenOverview(change func(*http.Request) (status.HoldChange, error)) func(*http.Request) (view, error) {
	return func(r *http.Request) (view, error) {
		_, err := change(r)
		return view{redirect: "/"}, err
	}
}

// A summary is the part of the overview that takes queries.
type summary struct {
	status.Report
	Causes        deadletter.Grouping
	Subscriptions []subscription.Status
	FirstVisit    *commandMenu
}

type overviewPage struct {
	summary
	Unknown bool // PostgreSQL could not be read, so the summary has only its Problems
	Charts  []chart
	Owners  []owner
	Orphans []status.Partition
	Relays  []status.Member
}

// An owner is a consumer with its partitions.
type owner struct {
	status.Member
	Partitions []status.Partition
}

func (c *Console) summarise(r *http.Request) (s summary, err error) {
	s.Report, err = c.getStatus(r)
	if err != nil {
		return s, err
	}
	s.Causes, err = c.letters.Groups(r.Context(), deadletter.Filter{}, overviewCauses)
	if err == nil {
		s.Subscriptions, err = subscription.Store{Pool: c.config.Pool, Schema: c.history.Schema, Registry: c.config.Registry}.List(r.Context())
	}
	if err == nil {
		s.FirstVisit, err = c.firstVisit(r.Context())
	}
	if err != nil {
		s.Problems = append(status.Unreadable(err), s.Problems...)
	}
	return s, err
}

// overviewPage still shows the charts when PostgreSQL is down.
func (c *Console) overviewPage(r *http.Request) (view, error) {
	ctx, cancel := context.WithTimeout(r.Context(), overviewTimeout)
	defer cancel()
	latest, err := c.summary.get(func() (summary, error) { return c.summarise(r.WithContext(ctx)) })
	if latest.Problems.Has(status.KindNATS) {
		c.summary.expireSoon() // waiting for NATS made it slow to load, and cost PostgreSQL nothing
	}
	page := overviewPage{summary: latest, Unknown: err != nil, Charts: charts(c.meter.Points())}
	ownedBy := func(name string) []status.Partition {
		return slices.DeleteFunc(slices.Clone(page.Partitions), func(p status.Partition) bool { return p.Owner != name })
	}
	for _, member := range page.Members {
		switch member.Role {
		case lease.RoleConsumer:
			page.Owners = append(page.Owners, owner{member, ownedBy(member.Name)})
		case lease.RoleRelay:
			page.Relays = append(page.Relays, member)
		}
	}
	page.Orphans = ownedBy("")
	return view{template: "overview", Title: "Overview", Section: "overview", Data: page}, nil
}
