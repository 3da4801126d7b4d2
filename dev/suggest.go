package dev

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/settle/settle/internal/cli"
	"github.com/settle/settle/internal/engine"
)

// suggest prints commands to try, made from the application's own.
func suggest(env *cli.Env, executable string) {
	program := invocation(executable)
	aggregate, command, body, ok := firstCommand(env.Registry)
	if !ok {
		env.Notef("\nReady. Ctrl-C stops everything. In another terminal, try:\n\n    %s schema\n\n", program)
		return
	}
	env.Notef("\nReady. Ctrl-C stops everything. In another terminal, try:\n\n    %s send %s %s demo '%s'\n    %s events %s demo\n\n",
		program, aggregate, command, strings.ReplaceAll(string(body), "'", `'\''`), program, aggregate)
}

// invocation says how to run this program again. What `go run` builds has no lasting path.
func invocation(executable string) string {
	info, ok := debug.ReadBuildInfo()
	if !ok || !strings.Contains(executable, "go-build") {
		return executable
	}
	local := "." + strings.TrimPrefix(info.Path, info.Main.Path)
	if _, err := os.Stat(filepath.Join(local, "main.go")); err == nil {
		return "go run " + local
	}
	return "go run " + info.Path
}

// firstCommand finds a command that creates an aggregate, with a body that passes its checks.
func firstCommand(registry *engine.Registry) (aggregate, command string, body []byte, ok bool) {
	for _, a := range registry.Aggregates() {
		for _, c := range a.Commands {
			var schema jsonSchema
			if !c.Creates || json.Unmarshal(c.Schema.JSONSchema(), &schema) != nil {
				continue
			}
			if body, err := json.Marshal(schema.example()); err == nil && registry.Check(a.Name, c.Name, body) == nil {
				return a.Name, c.Name, body, true
			}
		}
	}
	return "", "", nil, false
}

// jsonSchema is as much of a JSON Schema as it takes to make up a value.
type jsonSchema struct {
	Type       any                   `json:"type"` // a name, or a list of them
	Enum       []json.RawMessage     `json:"enum"`
	Minimum    json.Number           `json:"minimum"`
	Required   []string              `json:"required"`
	Properties map[string]jsonSchema `json:"properties"`
	Items      *jsonSchema           `json:"items"`
}

func (s jsonSchema) example() any {
	switch {
	case len(s.Enum) > 0:
		return s.Enum[0]
	case s.Type == "string":
		return "example"
	case s.Type == "integer", s.Type == "number":
		return cmp.Or(s.Minimum, "1")
	case s.Type == "boolean":
		return true
	case s.Type == "array" && s.Items != nil:
		return []any{s.Items.example()}
	case s.Type == "object":
		fields := map[string]any{}
		for name, field := range s.Properties {
			if slices.Contains(s.Required, name) {
				fields[name] = field.example()
			}
		}
		return fields
	}
	return nil
}
