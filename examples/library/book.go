package main

import (
	"time"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
)

// A Book is the state of one copy.
type Book struct {
	Reader string // empty while it is on the shelf
	Due    time.Time
}

// Commands say what someone wants.
type (
	Add struct {
		Title string `json:"title" min:"1"`
	}
	Lend struct {
		Reader string `json:"reader" min:"1"`
		Days   int    `json:"days,omitempty" min:"1" max:"90" default:"21"`
	}
	Return struct{}
	Chase  struct {
		Due time.Time `json:"due"`
	}
)

// Events say what has happened.
type (
	Added struct {
		Title string `json:"title"`
	}
	Lent struct {
		Reader string    `json:"reader"`
		Due    time.Time `json:"due"`
	}
	Returned struct{}
	Overdue  struct {
		Reader string `json:"reader"`
	}
)

func books() *handlers.Aggregate[Book] {
	book := handlers.NewAggregate[Book]("book")

	handlers.On[Book, Added](book, "added", nil)
	handlers.On(book, "lent", func(b *Book, e Lent) { b.Reader, b.Due = e.Reader, e.Due })
	handlers.On(book, "returned", func(b *Book, _ Returned) { *b = Book{} })
	handlers.On[Book, Overdue](book, "overdue", nil)

	handlers.Create(book, "add", add)
	handlers.Handle(book, "lend", lend)
	handlers.Handle(book, "return", giveBack)
	handlers.Handle(book, "chase", chase)
	return book
}

func add(_ *handlers.Context, _ Book, c Add) (handlers.Events, error) {
	return handlers.Events{Added(c)}, nil
}

func lend(ctx *handlers.Context, b Book, c Lend) (handlers.Events, error) {
	if b.Reader != "" {
		return nil, errors.Rejected("%s has this book", b.Reader)
	}
	due := ctx.Now().AddDate(0, 0, c.Days)
	ctx.Send("book", "chase", ctx.AggregateID(), Chase{Due: due}, handlers.At(due), handlers.Timer("due"))
	return handlers.Events{Lent{Reader: c.Reader, Due: due}}, nil
}

func giveBack(ctx *handlers.Context, b Book, _ Return) (handlers.Events, error) {
	if b.Reader == "" {
		return nil, errors.Rejected("this book is on the shelf")
	}
	ctx.Cancel("due")
	return handlers.Events{Returned{}}, nil
}

func chase(_ *handlers.Context, b Book, c Chase) (handlers.Events, error) {
	if !b.Due.Equal(c.Due) {
		return nil, nil // that loan ended just as the timer fired
	}
	return handlers.Events{Overdue{Reader: b.Reader}}, nil
}
