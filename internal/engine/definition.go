package engine

import (
	"reflect"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/settle/settle/event"
)

// A Part is a piece of an application. Package handlers makes them.
type Part interface{ addTo(*wiring) }

// An AggregateDef is an aggregate with its Go types erased. In the functions of
// a definition, a state, command or event is a pointer to its type.
type AggregateDef struct {
	Name  string
	Type  reflect.Type
	Clone func(state any) any

	StateVersion      *int // nil if none is declared
	StopsAtDeadLetter bool

	Events   []*EventDef
	Commands []*CommandDef
}

// An EventDef is one type of event. Its schema version is one more than the
// number of its upcasters.
type EventDef struct {
	Name      string
	Aliases   []string
	Type      reflect.Type
	Apply     func(state, event any) // nil if the event changes no state
	Applier   uintptr                // the code of the application's function behind Apply
	Upcasters []Upcaster
	Downcasts []Upcaster // at most one: from the event's type to that of version From, which new events are stored as

	Dropped, Retyped map[int][]string // by version, the stored fields whose change is meant
}

// An Upcaster turns version From of an event into the next, or an earlier form of a command into the command.
type Upcaster struct {
	From     int
	Old, New reflect.Type
	Convert  func(old any) any
}

// A CommandDef is one command and its handler.
type CommandDef struct {
	Name    string
	Aliases []string
	Type    reflect.Type
	Needs   Presence
	Handle  func(run *Run, state *State, command any) ([]any, error)
	Rules   []RepairRule

	Upcasters []Upcaster
}

// A Presence says whether a command needs its aggregate to exist.
type Presence int

// The presences.
const (
	MustExist Presence = iota
	MustNotExist
	MayExist
)

// A RepairRule may propose a new body for a failed command. Partial points to as
// much of the body as could be decoded.
type RepairRule func(id event.StreamID, body []byte, partial any, failure error) *Fix

// A Fix is the answer of a [RepairRule]. A Body that is not bytes is encoded as JSON.
type Fix struct {
	Body   any
	Reason string
	Guess  bool
}

// Middleware is the Part that wraps every handler. The first is outermost.
type Middleware []message.HandlerMiddleware

// Headers is the Part that lets handlers see more headers.
type Headers []string

// A Group is several Parts as one.
type Group []Part
