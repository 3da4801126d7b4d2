package console

import (
	"context"
	"net/http"
	"strconv"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/console/respond"
)

// actionRoutes are those of waiting work, timers and held messages, and of the record of what operators do to them.
func (c *Console) actionRoutes() map[string]http.Handler {
	waitKeys := []string{"aggregate", "aggregate_id", "handler", "command_id", "cause", "limit"}
	return map[string]http.Handler{
		"GET /api/v1/waiting":          endpoint(c, c.getWaits, append(waitKeys, "cursor")...),
		"GET /api/v1/waiting/causes":   endpoint(c, c.getWaitCauses, waitKeys...),
		"POST /api/v1/waiting/try":     endpoint(c, c.postTry),
		"GET /api/v1/timers":           endpoint(c, c.getTimers, "aggregate", "aggregate_id", "name", "command", "due_before", "limit", "cursor"),
		"POST /api/v1/timers/fire":     endpoint(c, c.fireTimers().post),
		"POST /api/v1/timers/cancel":   endpoint(c, c.cancelTimers().post),
		"GET /api/v1/outbox":           endpoint(c, c.getHeld, "topic", "key", "state", "limit", "cursor"),
		"GET /api/v1/outbox/{message}": endpoint(c, c.getHeldMessage),
		"POST /api/v1/outbox/retry":    endpoint(c, c.retryMessages().post),
		"POST /api/v1/outbox/drop":     endpoint(c, c.dropMessages().post),
		"GET /api/v1/actions":          endpoint(c, c.getActions, "aggregate", "aggregate_id", "limit", "cursor"),

		"GET /waiting":               c.page(c.waitingPage),
		"GET /waiting/try":           c.page(c.tryPage),
		"POST /waiting/try":          c.page(c.tryNow),
		"GET /timers":                c.page(c.timersPage),
		"GET /timers/{timer}":        c.page(c.timerPage),
		"POST /timers/{item}/fire":   c.page(c.fireTimers().submit),
		"POST /timers/{item}/cancel": c.page(c.cancelTimers().submit),
		"GET /outbox":                c.page(c.outboxPage),
		"GET /outbox/{message}":      c.page(c.heldMessagePage),
		"POST /outbox/{item}/retry":  c.page(c.retryMessages().submit),
		"POST /outbox/{item}/drop":   c.page(c.dropMessages().submit),
		"GET /actions":               c.page(c.actionsPage),
	}
}

func (c *Console) actions() action.Store {
	return action.Store{Pool: c.config.Pool, Namespace: c.config.Namespace}
}

// A tab is what the pages of this section share.
type tab struct {
	Path   string // of the list that the page belongs to
	Self   string // the page's own address, without the notice
	Query  string // of Self
	Paged  bool   // it is not the first page
	Notice string // what has just been done
}

var notices = map[action.Verb]string{
	action.TryNow:       "A try has been asked for. This page shows what comes of it.",
	action.FireTimer:    "The timer has been fired.",
	action.CancelTimer:  "The timer has been cancelled.",
	action.RetryMessage: "The relay will try the message again.",
	action.DropMessage:  "The message has been dropped.",
}

// pastTenses say in a trace what an operator has done to a step.
var pastTenses = map[action.Verb]string{
	action.TryNow: "a try was asked for", action.FireTimer: "fired", action.CancelTimer: "cancelled", action.RetryMessage: "retried", action.DropMessage: "dropped",
}

func tabOf(r *http.Request, path string) tab {
	query := r.URL.Query()
	notice := notices[action.Verb(query.Get("done"))]
	query.Del("done")
	return tab{Path: path, Self: withQuery(path + "?" + query.Encode()), Query: query.Encode(), Paged: query.Get("cursor") != "", Notice: notice}
}

func tabView[T any](template, title string, data T) view {
	return view{template: template, Title: title, Section: "waiting", Data: data}
}

// numberIn reads a number from the path.
func numberIn(r *http.Request, name string) (int64, error) {
	n, err := strconv.ParseInt(r.PathValue(name), 10, 64)
	if err != nil {
		return 0, respond.Problemf(http.StatusNotFound, "%.40q is not a number that a list has given", r.PathValue(name))
	}
	return n, nil
}

// pageOf reads the limit of a list whose cursor is a number.
func pageOf(r *http.Request) (cursor int64, limit int, err error) {
	cursor, err = integer(r, "cursor", 0)
	if err == nil {
		limit, err = limitOf(r)
	}
	return cursor, limit, err
}

func (c *Console) getActions(r *http.Request) (action.Listing, error) {
	cursor, limit, err := pageOf(r)
	if err != nil {
		return action.Listing{}, err
	}
	return c.actions().List(r.Context(), action.Filter{Aggregate: r.FormValue("aggregate"), AggregateID: r.FormValue("aggregate_id")}, cursor, limit)
}

type actionsPage struct {
	tab
	action.Listing
}

func (c *Console) actionsPage(r *http.Request) (view, error) {
	listing, err := c.getActions(r)
	return tabView("actions", "Actions", actionsPage{tabOf(r, "/actions"), listing}), err
}

// A narrowable is a filter that may have no condition.
type narrowable interface{ Narrowed() bool }

// An actionRequest is the body of an API request that acts on what a filter matches.
type actionRequest[F narrowable] struct {
	Filter nonEmpty[F] `json:"filter"`
	All    bool        `json:"all"`
	DryRun bool        `json:"dry_run"`
	Yes    bool        `json:"yes"`
	Note   string      `json:"note"`
}

func decodeAction[F narrowable](r *http.Request) (actionRequest[F], action.By, error) {
	request, err := decode[actionRequest[F]](r)
	if err == nil && request.Filter.value.Narrowed() == request.All {
		err = errors.Invalid(`send either a filter or "all": true`)
	}
	return request, action.By{Actor: actorOf(r), Note: request.Note}, err
}

// An itemChange is one thing that can be done to timers or to held messages.
type itemChange[F narrowable, T action.Item] struct {
	verb  action.Verb
	final bool   // it cannot be undone
	list  string // the page to return to
	gone  string // says that an item is no longer there
	plan  func(context.Context, F) (action.Plan[T], error)
	apply func(context.Context, action.Plan[T], action.By) (action.Result[T], error)
}

// post serves the API.
func (c itemChange[F, T]) post(r *http.Request) (result action.Result[T], err error) {
	request, by, err := decodeAction[F](r)
	if err == nil && c.final && !request.DryRun && !request.Yes {
		err = errors.Invalid(`this cannot be undone: send "dry_run": true to see what it would take, or "yes": true`)
	}
	if err != nil {
		return result, err
	}
	plan, err := c.plan(r.Context(), request.Filter.value)
	if err != nil || request.DryRun {
		return plan.Result, err
	}
	return c.apply(r.Context(), plan, by)
}

// submit serves the form on the page of one item.
func (c itemChange[F, T]) submit(r *http.Request) (view, error) {
	id, err := numberIn(r, "item")
	if err != nil {
		return view{}, err
	}
	result, err := c.apply(r.Context(), action.Plan[T]{IDs: []int64{id}}, action.By{Actor: actorOf(r), Note: r.FormValue("note")})
	if err == nil && result.Count == 0 {
		err = respond.Problemf(http.StatusConflict, "nothing was changed: %s", c.gone)
	}
	return view{redirect: withQuery(c.list, "done", c.verb)}, err
}
