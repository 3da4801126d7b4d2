package handlers_test

import (
	"reflect"
	"testing"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/settletest"
)

type (
	page      struct{ Lines int }
	lineAdded struct{ Number int }
	addLine   struct{ Number int }
)

// pages returns an aggregate that no command of its own creates.
func pages() (*handlers.Aggregate[page], *handlers.CommandType[addLine]) {
	a := handlers.NewAggregate[page]("page")
	handlers.On(a, "line-added", func(p *page, e lineAdded) { p.Lines = e.Number })
	return a, handlers.Handle(a, "add-line", func(_ *handlers.Context, _ page, c addLine) (handlers.Events, error) {
		return handlers.Events{lineAdded(c)}, nil
	})
}

func TestAHandlerLoadsOrCreatesAnotherAggregate(t *testing.T) {
	t.Parallel()
	a, _ := pages()
	adding := func(load func(*handlers.Context, string) (*handlers.Loaded[page], error)) *settletest.Scenario {
		return settletest.For(t, a, notes(func(ctx *handlers.Context) error {
			p, err := load(ctx, "p")
			if err == nil {
				p.Append(lineAdded{p.State.Lines + 1})
			}
			return err
		}))
	}
	writeIn := func(s *settletest.Scenario) *settletest.Result { return s.When("note", "write", "n", write{"x"}) }

	s := adding(a.Load)
	writeIn(s).ThenFails(errors.CodeNotFound, `page "p" does not exist`)
	writeIn(s.Given("page", "p", lineAdded{4})).ThenOn("page", "p", lineAdded{5})

	s = adding(a.Create)
	writeIn(s).Then(written{"x"}).ThenOn("page", "p", lineAdded{1})
	writeIn(s).ThenFails(errors.CodeRejected, `page "p" already exists`)

	s = adding(a.LoadOrCreate)
	writeIn(s).ThenOn("page", "p", lineAdded{1})
	writeIn(s).ThenOn("page", "p", lineAdded{2})

	writeIn(adding(func(ctx *handlers.Context, id string) (*handlers.Loaded[page], error) {
		_, _ = a.Create(ctx, id)
		return a.Create(ctx, id)
	})).ThenFails(errors.CodeRejected, "already exists")
}

func TestADeclaredCommandKnowsItsAddress(t *testing.T) {
	t.Parallel()
	a, add := pages()
	settletest.For(t, a, notes(func(ctx *handlers.Context) error {
		add.Send(ctx, "p", addLine{7})
		return nil
	})).When("note", "write", "n", write{"x"}).
		ThenSends(settletest.Message{Aggregate: "page", Command: "add-line", AggregateID: "p", Body: addLine{7}})

	want := client.Command{Aggregate: "page", Name: "add-line", AggregateID: "p", Body: addLine{7}}
	if got := client.To(add, "p", addLine{7}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
