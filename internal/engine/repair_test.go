package engine_test

import (
	"testing"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
)

func TestARepairKeepsTheProducersZero(t *testing.T) {
	type charge struct {
		Fee int `json:"fee" default:"5"`
	}
	a := handlers.NewAggregate[box]("box")
	handlers.Create(a, "charge", func(*handlers.Context, box, charge) (handlers.Events, error) { return nil, nil }).
		Repair(func(b handlers.Broken[charge]) *handlers.Fix { return &handlers.Fix{Body: b.Command} })
	got := must.Get(must.Get(engine.NewRegistry(a)).Repairs(boxID, "charge", []byte(`{"fee":0,"stray":1}`), nil))
	if len(got) != 1 || string(got[0].Body) != `{"fee":0}` {
		t.Errorf("got %+v", got)
	}
}
