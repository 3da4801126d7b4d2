package main

import (
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
)

// A Customer belongs to one tenant.
type Customer struct {
	Tenant string `json:"tenant"`
	Name   string `json:"name"`
}

// Register is the command that makes a customer.
type Register struct {
	Name  string `json:"name" min:"1" max:"200" personal:"true"`
	Email string `json:"email" min:"3" max:"254" personal:"true"`
}

// Registered is its event. `forget` blanks the personal fields of both.
type Registered struct {
	Tenant string `json:"tenant"`
	Name   string `json:"name" personal:"true"`
	Email  string `json:"email" personal:"true"`
}

func (b *billing) declareCustomers() {
	b.customers = handlers.NewAggregate[Customer]("customer")
	handlers.On(b.customers, "registered", func(c *Customer, e Registered) { c.Tenant, c.Name = e.Tenant, e.Name })
	handlers.Create(b.customers, "register", register)
}

// register lets one customer of each tenant have an address.
func register(ctx *handlers.Context, _ Customer, c Register) (handlers.Events, error) {
	if ctx.Header(tenant) == "" {
		return nil, errors.Invalid("the header %s is missing", tenant)
	}
	if err := ctx.Claim("email at "+ctx.Header(tenant), strings.ToLower(c.Email)); err != nil {
		return nil, err
	}
	return handlers.Events{Registered{Tenant: ctx.Header(tenant), Name: c.Name, Email: c.Email}}, nil
}

// checkTenant refuses a command from any tenant but an aggregate's own.
func checkTenant(ctx *handlers.Context, own string) error {
	if ctx.Header(tenant) != own {
		return errors.Unauthorized("that belongs to another tenant")
	}
	return nil
}
