package console

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/event"
	"github.com/settle/settle/internal/admin/compose"
	"github.com/settle/settle/internal/admin/deadletter"
	"github.com/settle/settle/internal/admin/trace"
	"github.com/settle/settle/internal/console/respond"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/store/postgres"
)

type commandList struct {
	Commands []listedCommand `json:"commands"`
}

type listedCommand struct {
	Aggregate string          `json:"aggregate"`
	Name      string          `json:"name"`
	Creates   bool            `json:"creates"`
	Schema    json.RawMessage `json:"schema"`
}

func (c *Console) getCommands(*http.Request) (commandList, error) {
	list := commandList{Commands: []listedCommand{}}
	for _, a := range c.config.Registry.Aggregates() {
		for _, command := range a.Commands {
			list.Commands = append(list.Commands, listedCommand{a.Name, command.Name, command.Creates, command.Schema.JSONSchema()})
		}
	}
	return list, nil
}

func (c *Console) postDryRun(r *http.Request) (deadletter.Trial, error) {
	command, err := c.commands.Read(r)
	if err := cmp.Or(checkEscapedID(r), err); err != nil {
		return deadletter.Trial{}, err
	}
	return c.letters.Try(r.Context(), compose.AsSent(command))
}

// A commandMenu lists what can be sent to the service.
type commandMenu struct {
	Aggregates []engine.AggregateInfo
	ID         string // of the aggregate to fill in
}

// firstVisit returns the menu for a service that has decided nothing yet, and nil for any other.
func (c *Console) firstVisit(ctx context.Context) (*commandMenu, error) {
	used, err := postgres.SelectValue[bool](ctx, c.config.Pool, "look for a first command", c.history.Schema.SQL(`
		SELECT coalesce((SELECT true FROM settle.events ORDER BY stream, version LIMIT 1), (SELECT true FROM settle.journal ORDER BY stream LIMIT 1), false)`))
	if used || err != nil {
		return nil, err
	}
	return &commandMenu{Aggregates: c.config.Registry.Aggregates()}, nil
}

func (c *Console) commandsPage(r *http.Request) (view, error) {
	menu := commandMenu{ID: r.FormValue("id")}
	for _, a := range c.config.Registry.Aggregates() {
		if a.Name == cmp.Or(r.FormValue("aggregate"), a.Name) {
			menu.Aggregates = append(menu.Aggregates, a)
		}
	}
	return view{template: "commands", Title: "Commands", Section: "commands", Data: menu}, nil
}

// A commandPage is the form of one command, with everything that was typed into it.
type commandPage struct {
	Aggregate, Command string
	Form               *compose.Form
	Typed              url.Values
	AsJSON             bool     // the body is typed as a whole
	Headers            []string // that the application allows
	Nonce              string   // see madeUpID

	Problem   error
	IDProblem error
	Trial     *deadletter.Trial
	Verdict   *client.Verdict

	NATSLine, CurlLine string
	Example            bool // the lines are not yet made from the form
	Embedded           bool

	schema *body.Schema
}

// Stream returns the aggregate that the command was sent to.
func (p *commandPage) Stream() event.StreamID {
	return event.StreamID{Aggregate: p.Aggregate, ID: typedID(p.Typed.Get("aggregate_id"))}
}

// Sent traces the command that has a verdict.
func (p *commandPage) Sent() trace.Ref { return trace.Ref{ID: p.Verdict.CommandID, In: p.Stream()} }

// Repeatable reports whether the command has its verdict, and a new nonce would make another like it.
func (p *commandPage) Repeatable() bool {
	return p.Verdict != nil && p.Verdict.Outcome != client.Pending && p.option("command_id") == ""
}

func (p *commandPage) option(name string) string {
	return strings.TrimSpace(p.Typed.Get("option/" + name))
}

// HasOptions reports whether anything was typed into the fields that are folded away.
func (p *commandPage) HasOptions() bool {
	for name := range p.Typed {
		if strings.HasPrefix(name, "option/") && p.Typed.Get(name) != "" {
			return true
		}
	}
	return false
}

// commandPage shows a command's form, and for a POST does what its button says.
// Whatever goes wrong after that is shown on the form, so nothing typed is lost.
func (c *Console) commandPage(r *http.Request) (view, error) {
	page := &commandPage{
		Aggregate: r.PathValue("aggregate"), Command: r.PathValue("command"), Typed: r.PostForm, Headers: c.config.Registry.AllowedHeaders(),
		AsJSON: r.PostForm.Has("json"), Nonce: cmp.Or(r.PostFormValue("nonce"), rand.Text()), Embedded: c.config.Listener == nil,
	}
	page.schema = c.config.Registry.Schema(page.Aggregate, page.Command)
	if page.schema == nil {
		return view{}, respond.Problemf(http.StatusNotFound, "this build has no command %.80q for %.80q", page.Command, page.Aggregate)
	}
	if id := r.URL.Query().Get("id"); id != "" && r.Method != http.MethodPost {
		page.Typed = url.Values{"aggregate_id": {showID(id)}}
	}
	page.Form = compose.NewForm(page.schema, page.Typed)
	v := view{template: "command", Title: page.Aggregate + " " + page.Command, Section: "commands", Data: page}

	example := deadletter.NewCommand{Stream: page.Stream(), Name: page.Command, Body: page.Form.Example()}
	example.Stream.ID, page.Example = cmp.Or(example.Stream.ID, "ID"), true
	c.writeLines(r, page, example)
	switch action := r.PostFormValue("action"); action {
	case "json":
		page.AsJSON = true
		page.Typed.Set("json", indented(page.Form.Body()))
	case "another":
		page.Nonce = rand.Text()
	case "dry-run", "send":
		page.Problem = c.runCommand(r, page, action == "send")
		v.status = statusOf(page.Problem)
	}
	return v, nil
}

func indented(data []byte) string {
	var out bytes.Buffer
	if json.Indent(&out, data, "", "  ") != nil {
		return string(data)
	}
	return out.String()
}

func (c *Console) runCommand(r *http.Request, page *commandPage, send bool) error {
	command, err := page.read()
	if err == nil {
		err = c.commands.Check(command)
	}
	if err != nil {
		return err
	}
	page.Example = false
	c.writeLines(r, page, compose.AsSent(command))
	if !send {
		trial, err := c.letters.Try(r.Context(), compose.AsSent(command))
		if err == nil {
			page.Trial = &trial
		}
		return err
	}
	verdict, err := c.commands.Send(r.Context(), command)
	if err != nil {
		return respond.Problemf(http.StatusServiceUnavailable,
			"%v. It may be stored all the same. Pressing Send again is safe: unchanged, it keeps its command id", err)
	}
	c.config.Logger.Info("an operator has sent a command", "aggregate", command.Aggregate, "command", command.Name, "command_id", command.ID, "actor", actorOf(r))
	page.Verdict = &verdict
	return nil
}

// read returns the command that the form holds. A body that the schema refuses is never sent, since it could only become a dead letter.
func (p *commandPage) read() (client.Command, error) {
	command := client.Command{
		Aggregate: p.Aggregate, Name: p.Command, AggregateID: p.Stream().ID, CorrelationID: p.option("correlation_id"), Header: nats.Header{},
	}
	p.IDProblem = p.Stream().Validate()
	data, err := p.body()
	if err := cmp.Or(p.IDProblem, err); err != nil {
		return command, err
	}
	command.Body = data
	for _, name := range p.Headers {
		if value := p.option("header/" + name); value != "" {
			command.Header.Set(name, value)
		}
	}
	if text := p.option("expected_version"); text != "" {
		version, err := strconv.ParseInt(text, 10, 64)
		if err != nil {
			return command, errors.Invalid("the expected version must be a whole number, not %.40q", text)
		}
		command.ExpectedVersion = &version
	}
	command.ID = cmp.Or(p.option("command_id"), madeUpID(p.Nonce, command))
	return command, nil
}

func (p *commandPage) body() ([]byte, error) {
	if !p.AsJSON {
		return p.Form.Body(), p.Form.Check()
	}
	var compact bytes.Buffer
	data := []byte(p.Typed.Get("json"))
	err := p.schema.Check(data)
	if err == nil {
		err = json.Compact(&compact, data)
	}
	return compact.Bytes(), err
}

// madeUpID is the same for a form that is submitted twice, so a reload or a double click sends one command.
// It differs once anything in the form is changed. Only "Send another" renews the nonce, and that sends nothing:
// the second click of a double click may land on the page that the first has loaded.
func madeUpID(nonce string, command client.Command) string {
	sent := compose.AsSent(command)
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q %q", nonce, sent.Stream, sent.Name, sent.Body, sent.Headers))
	return fmt.Sprintf("console-%x", sum[:10])
}

func (c *Console) writeLines(r *http.Request, page *commandPage, command deadletter.NewCommand) {
	var server string
	if connected, err := url.Parse(c.config.NATS.ConnectedUrl()); err == nil && connected.Host != "" {
		server = connected.Scheme + "://" + connected.Host // without any credentials
	}
	page.NATSLine = compose.NATSLine(server, c.config.Namespace, command)
	page.CurlLine = compose.CurlLine(c.originOf(r)+siteOf(r).root, c.guard.Token != "", command)
}

// originOf returns the scheme and host by which the browser reached the console, through any proxy.
func (c *Console) originOf(r *http.Request) string {
	if public := c.config.PublicURL; public.Host != "" {
		return public.Scheme + "://" + public.Host
	}
	if from, err := url.Parse(r.Referer()); err == nil && from.Host != "" && r.Header.Get("Sec-Fetch-Site") == "same-origin" {
		return from.Scheme + "://" + from.Host
	}
	scheme := "http"
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		scheme = "https"
	}
	host, _, _ := strings.Cut(r.Header.Get("X-Forwarded-Host"), ",")
	return scheme + "://" + cmp.Or(host, r.Host)
}
