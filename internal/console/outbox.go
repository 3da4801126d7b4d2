package console

import (
	"net/http"

	"github.com/settle/settle/internal/admin/action"
	"github.com/settle/settle/internal/admin/holds"
)

func (c *Console) holds() holds.Service { return holds.Service(c.actions()) }

type heldList struct {
	holds.Listing
	RefusedCommands holds.Refused `json:"refused_commands"`
}

func heldFilterOf(r *http.Request) holds.Filter {
	return holds.Filter{Topic: r.FormValue("topic"), Key: r.FormValue("key"), State: r.FormValue("state")}
}

func (c *Console) getHeld(r *http.Request) (list heldList, err error) {
	cursor, limit, err := pageOf(r)
	if err == nil {
		list.Listing, err = c.holds().List(r.Context(), heldFilterOf(r), cursor, limit)
	}
	if err == nil {
		list.RefusedCommands, err = c.holds().RefusedCommands(r.Context())
	}
	return list, err
}

func (c *Console) getHeldMessage(r *http.Request) (holds.Whole, error) {
	id, err := numberIn(r, "message")
	if err != nil {
		return holds.Whole{}, err
	}
	return c.holds().Show(r.Context(), id)
}

func (c *Console) retryMessages() itemChange[holds.Filter, holds.Message] {
	return itemChange[holds.Filter, holds.Message]{
		verb: action.RetryMessage, list: "/outbox", gone: "the message has been published or dropped", plan: c.holds().Plan, apply: c.holds().Retry,
	}
}

func (c *Console) dropMessages() itemChange[holds.Filter, holds.Message] {
	change := c.retryMessages()
	change.verb, change.final, change.apply = action.DropMessage, true, c.holds().Drop
	return change
}

type outboxPage struct {
	tab
	heldList
	Filter holds.Filter
}

func (c *Console) outboxPage(r *http.Request) (view, error) {
	list, err := c.getHeld(r)
	return tabView("outbox", "Outbox", outboxPage{tabOf(r, "/outbox"), list, heldFilterOf(r)}), err
}

func (c *Console) heldMessagePage(r *http.Request) (view, error) {
	message, err := c.getHeldMessage(r)
	return tabView("message", "Held message", message), err
}
