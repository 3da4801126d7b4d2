package main

import "github.com/settle/settle/handlers"

// Stock is what the shop has of one product, whose SKU is the aggregate's id.
type Stock struct {
	Free     int64
	Reserved map[string]int64 // by order
}

// The commands of a stock.
type (
	Add struct {
		Quantity int64 `json:"quantity" min:"1" max:"1000000"`
	}
	Reserve struct {
		Order    string `json:"order"`
		Quantity int64  `json:"quantity" min:"1"`
	}
	Release struct {
		Order string `json:"order"`
	}
	Ship struct {
		Order string `json:"order"`
	}
)

// The events of a stock.
type (
	Added    Add
	Reserved Reserve
	Released Release
	Shipped  Ship
)

func stock() *handlers.Aggregate[Stock] {
	stock := handlers.NewAggregate[Stock]("stock")

	handlers.On(stock, "added", func(s *Stock, e Added) { s.Free += e.Quantity })
	handlers.On(stock, "reserved", func(s *Stock, e Reserved) {
		if s.Reserved == nil {
			s.Reserved = map[string]int64{}
		}
		s.Free, s.Reserved[e.Order] = s.Free-e.Quantity, e.Quantity
	})
	handlers.On(stock, "released", func(s *Stock, e Released) {
		s.Free += s.Reserved[e.Order]
		delete(s.Reserved, e.Order)
	})
	handlers.On(stock, "shipped", func(s *Stock, e Shipped) { delete(s.Reserved, e.Order) })

	handlers.CreateOrHandle(stock, "add", add)
	handlers.Handle(stock, "reserve", reserve)
	handlers.Handle(stock, "release", release)
	handlers.Handle(stock, "ship", ship)
	return stock
}

func add(_ *handlers.Context, _ Stock, c Add) (handlers.Events, error) {
	return handlers.Events{Added(c)}, nil
}

// reserve answers the order either way. An error would leave it to its deadline.
func reserve(ctx *handlers.Context, s Stock, c Reserve) (handlers.Events, error) {
	if c.Quantity > s.Free {
		ctx.Send("order", "cancel", c.Order, Cancel{Reason: "out of stock"})
		return nil, nil
	}
	ctx.Send("order", "bill", c.Order, Bill{})
	return handlers.Events{Reserved(c)}, nil
}

func release(_ *handlers.Context, s Stock, c Release) (handlers.Events, error) {
	if s.Reserved[c.Order] == 0 {
		return nil, nil
	}
	return handlers.Events{Released(c)}, nil
}

func ship(_ *handlers.Context, _ Stock, c Ship) (handlers.Events, error) {
	return handlers.Events{Shipped(c)}, nil
}
