package cli

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/cli/asyncapi"
	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/engine"
)

type schemaCmd struct {
	Aggregate string `arg:"" optional:"" help:"List only this aggregate's commands and events."`
	Name      string `arg:"" optional:"" help:"Print only this command's or event's schema, ready for a code generator."`

	Kind     string `env:"-" enum:"any,command,event" default:"any" help:"One of ${enum}."`
	AsyncAPI bool   `env:"-" name:"asyncapi" help:"Print one AsyncAPI 3 document, with subjects, headers and verdicts."`
}

// A schemaEntry is a line of `schema --json`.
type schemaEntry struct {
	Aggregate string          `json:"aggregate"`
	Kind      string          `json:"kind"`
	Name      string          `json:"name"`
	Aliases   []string        `json:"aliases,omitempty"`
	Version   int             `json:"version,omitempty"` // of an event's schema
	Subject   string          `json:"subject"`           // with * for the id
	Schema    json.RawMessage `json:"schema"`
}

func (c *schemaCmd) Run(env *Env) error {
	write := env.PrintIndentedJSON
	if env.JSON {
		write = env.PrintJSON
	}
	all := schemaEntries(env)
	entries := slices.DeleteFunc(slices.Clone(all), func(e schemaEntry) bool {
		return c.Aggregate != "" && e.Aggregate != c.Aggregate || c.Kind != "any" && e.Kind != c.Kind ||
			c.Name != "" && e.Name != c.Name && !slices.Contains(e.Aliases, c.Name)
	})
	switch {
	case len(entries) == 0:
		var known []string
		for _, e := range all {
			known = append(known, e.Aggregate+" "+e.Name)
		}
		return errors.New("no such schema; this build has: " + strings.Join(known, ", "))
	case c.AsyncAPI:
		document, err := describeAsyncAPI(env, entries)
		if err != nil {
			return err
		}
		return write(document)
	case c.Name != "" && len(entries) > 1:
		return program.Usagef("%s is both a command and an event: choose with --kind", c.Name)
	case c.Name != "":
		return write(entries[0].Schema)
	}
	for _, entry := range entries {
		if err := write(entry); err != nil {
			return err
		}
	}
	return nil
}

// describeAsyncAPI returns the document of the chosen entries.
func describeAsyncAPI(env *Env, chosen []schemaEntry) (*asyncapi.Document, error) {
	aggregates := env.Registry.Aggregates()
	for i, a := range aggregates {
		leftOut := func(kind, name string) bool {
			return !slices.ContainsFunc(chosen, func(e schemaEntry) bool { return e.Aggregate == a.Name && e.Kind == kind && e.Name == name })
		}
		aggregates[i].Commands = slices.DeleteFunc(a.Commands, func(c engine.CommandInfo) bool { return leftOut("command", c.Name) })
		aggregates[i].Events = slices.DeleteFunc(a.Events, func(e engine.EventInfo) bool { return leftOut("event", e.Name) })
	}
	return asyncapi.Describe(env.Namespace(), env.Build(), aggregates, env.Registry.AllowedHeaders())
}

func schemaEntries(env *Env) []schemaEntry {
	var entries []schemaEntry
	namespace := string(env.Namespace())
	for _, a := range env.Registry.Aggregates() {
		for _, c := range a.Commands {
			entries = append(entries, schemaEntry{
				Aggregate: a.Name, Kind: "command", Name: c.Name, Aliases: c.Aliases,
				Subject: namespace + ".cmd." + a.Name + "." + c.Name + ".*", Schema: c.Schema.JSONSchema(),
			})
		}
		for _, e := range a.Events {
			entries = append(entries, schemaEntry{
				Aggregate: a.Name, Kind: "event", Name: e.Name, Aliases: e.Aliases, Version: e.Version,
				Subject: namespace + ".evt." + a.Name + "." + e.Name + ".*", Schema: e.Schema.JSONSchema(),
			})
		}
	}
	return entries
}
