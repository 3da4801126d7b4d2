package handlers_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/handlers"
	"github.com/settle/settle/settletest"
)

func TestAScenarioKeepsClaims(t *testing.T) {
	t.Parallel()
	var do func(*handlers.Context) error
	s := settletest.For(t, notes(func(ctx *handlers.Context) error { return do(ctx) }))
	claim := func(id, scope, key string) *settletest.Result {
		do = func(ctx *handlers.Context) error { return ctx.Claim(scope, key) }
		return s.When("note", "write", id, write{})
	}
	release := func(id string) {
		do = func(ctx *handlers.Context) error { ctx.Release("ab", "c"); return nil }
		s.When("note", "write", id, write{}).Then(written{})
	}
	claim("one", "ab", "c").Then(written{})
	claim("one", "ab", "c").Then(written{})
	claim("two", "a", "bc").Then(written{})
	claim("two", "ab", "C").Then(written{})
	release("two")
	claim("two", "ab", "c").ThenFails(errors.CodeRejected, `that key of "ab" is already taken`)
	release("one")
	claim("two", "ab", "c").Then(written{})
}

func TestABadClaimFailsTheCommandThoughItsErrorIsIgnored(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		scope, key string
		keys       int
		code       errors.Code
		text       string
	}{
		{"", "k", 1, errors.CodeInvalidState, "the scope is empty"},
		{"a\x00", "k", 1, errors.CodeInvalidState, "NUL"},
		{strings.Repeat("s", 257), "k", 1, errors.CodeInvalidState, "the limit is 256"},
		{"s", "", 1, errors.CodeInvalidState, `the key of "s" is empty`},
		{"s", strings.Repeat("k", 4097), 1, errors.CodeTooLarge, "the limit is 4096"},
		{"s", "k", 1001, errors.CodeTooLarge, "at most 1000"},
	} {
		settletest.For(t, notes(func(ctx *handlers.Context) error {
			_ = ctx.Claim(c.scope, c.key)
			for i := 1; i < c.keys; i++ {
				ctx.Release(c.scope, fmt.Sprint(i))
			}
			return nil
		})).When("note", "write", "n", write{}).ThenFails(c.code, c.text)
	}
}

func TestAFailureThatMiddlewareSwallowsTakesNoKey(t *testing.T) {
	t.Parallel()
	swallow := func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			produced, _ := next(msg)
			return produced, nil
		}
	}
	s := settletest.For(t, handlers.Middleware(swallow), notes(func(ctx *handlers.Context) error {
		if err := ctx.Claim("s", "k"); err != nil || ctx.AggregateID() == "good" {
			return err
		}
		return errors.Rejected("no")
	}))
	s.When("note", "write", "bad", write{}).Then()
	s.When("note", "write", "good", write{}).Then(written{})
}
