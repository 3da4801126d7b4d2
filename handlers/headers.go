package handlers

import "github.com/settle/settle/internal/engine"

// CarryHeaders is [AllowHeaders] for headers, such as Tenant, that go on to all that
// follows from a command: its events, as stored and as published, its messages and
// timers, and the messages of reactions to those events. A read model or a reaction
// gets one with e.Header(name). [WithHeader] gives one message another value.
//
// A command whose carried headers are over 1 KiB, names included, fails with invalid.
func CarryHeaders(names ...string) Part { return engine.CarriedHeaders(names) }
