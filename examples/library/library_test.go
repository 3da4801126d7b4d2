package main

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/settletest"
)

func TestABookHasOneReader(t *testing.T) {
	settletest.For(t, books()).
		Given("book", "dune", Added{Title: "Dune"}, Lent{Reader: "ada"}).
		When("book", "lend", "dune", Lend{Reader: "bob"}).
		ThenFails(errors.CodeRejected, "ada has this book")
}

func TestOnlyALateReaderIsReminded(t *testing.T) {
	mail := make(chan string, 10)
	s := settletest.Start(t, app(func(_ context.Context, _, to, _ string) error {
		mail <- to
		return nil
	}))
	for book, reader := range map[string]string{"dune": "ada", "emma": "bob"} {
		s.Send("book", "add", book, Add{Title: book})
		s.Send("book", "lend", book, Lend{Reader: reader})
	}
	s.Send("book", "return", "emma", nil)

	s.Advance(30 * 24 * time.Hour)

	if len(mail) != 1 || <-mail != "ada" {
		t.Error("want one reminder, to ada")
	}
	if out := settletest.Query[string](s, `SELECT book FROM loans`); !slices.Equal(out, []string{"dune"}) {
		t.Errorf("on loan: %v", out)
	}
}
