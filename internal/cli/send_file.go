package cli

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/settle/settle/client"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/cli/commandfile"
	"github.com/settle/settle/internal/cli/program"
)

const (
	maxFileBytes   = 1 << 30 // the file is held in memory, so that what is sent is what was checked
	maxBadRowsSaid = 20

	fileFormats = "--file takes JSON Lines or a JSON array, in UTF-8 or in UTF-16 with a byte-order mark. Convert CSV or a spreadsheet to one of those."
)

// A rowResult is a line of `send --file --json`.
type rowResult struct {
	Line int `json:"line"`
	client.Verdict
}

func (c *sendCmd) sendAll(ctx context.Context, sender *client.Client, commands iter.Seq[client.Command]) iter.Seq[client.Result] {
	if c.Wait {
		return sender.SendAll(ctx, commands)
	}
	return sender.PublishAll(ctx, commands)
}

// sendFile sends nothing unless every row can be sent.
func (c *sendCmd) sendFile(ctx context.Context, env *Env) error {
	text, err := readText(ctx, env, c.File, maxFileBytes)
	if err != nil {
		return err
	}
	sender, err := c.client(env)
	if err != nil {
		return err
	}
	defer sender.Close()
	rows := func(yield func(commandfile.Row) bool) {
		for row := range commandfile.Rows(text, c.Batch) {
			row.Command.CorrelationID = cmp.Or(row.Command.CorrelationID, c.CorrelationID)
			row.Command.Header = c.header
			if !yield(row) {
				return
			}
		}
	}
	lines, err := c.checkRows(ctx, env, sender, rows)
	if err != nil {
		return err
	}
	if len(lines) == 0 && !bytes.ContainsRune(text, '[') { // an empty array is meant, but a blank file is what a failed export leaves
		return errors.New("the file holds no commands")
	}

	totals := &tally{rows: len(lines), outcomes: map[client.Outcome]int{}, lastVerdict: time.Now()}
	commands := func(yield func(client.Command) bool) {
		for row := range rows {
			if totals.stalled || !yield(row.Command) {
				return
			}
		}
	}
	progress := env.Progress("sending", len(lines))
	for result := range c.sendAll(ctx, sender, commands) {
		line, verdict := lines[result.Index], result.Verdict
		totals.add(line, result, c.Timeout)
		switch {
		case verdict.Outcome == "":
		case env.JSON:
			progress.Clear()
			if err := env.PrintJSON(rowResult{line, verdict}); err != nil {
				return err
			}
		case verdict.Error != nil, result.Err != nil && !totals.stalled && ctx.Err() == nil:
			progress.Clear()
			env.Printf("line %d: ", line)
			printVerdict(env, verdict)
		}
		progress.Add(1)
	}
	progress.Clear()
	return totals.report(env, c.Wait)
}

// checkRows reports bad rows, and returns the line of each row if there is none.
func (c *sendCmd) checkRows(ctx context.Context, env *Env, sender *client.Client, rows iter.Seq[commandfile.Row]) ([]int, error) {
	var lines []int
	var bad, parsed, derived, firstDerived int
	for row := range rows {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		lines = append(lines, row.Line)
		if row.Derived {
			derived++
			firstDerived = cmp.Or(firstDerived, row.Line)
		}
		if row.Err == nil {
			parsed++
			row.Err = sender.Check(row.Command)
		}
		if row.Err == nil && c.Check {
			body, _ := row.Command.Body.(json.RawMessage) // none stands for {}
			row.Err = env.Registry.Check(row.Command.Aggregate, row.Command.Name, body)
		}
		if row.Err != nil {
			bad++
			if bad <= maxBadRowsSaid {
				env.Notef("line %d: %s\n", row.Line, row.Err)
			}
		}
	}
	switch {
	case bad > 0 && parsed == 0:
		return nil, fmt.Errorf("nothing was sent, because no row could be read\n%s", fileFormats)
	case bad > 0:
		return nil, fmt.Errorf("nothing was sent, because of %s", count(bad, "bad row"))
	case derived > 0 && strings.TrimSpace(c.Batch) == "":
		return nil, program.Usagef("nothing was sent: %s, the first on line %d, without a command_id could be a new command or a resend of an equal one.\n"+
			"Add --batch NAME: a new name, such as payroll-may, for new commands, and the same name to send them again safely.", count(derived, "row"), firstDerived)
	}
	return lines, nil
}

// A tally counts the outcomes of a file's commands.
type tally struct {
	rows        int
	outcomes    map[client.Outcome]int
	duplicates  int
	unstored    error // the first reason why a row could not be stored
	lastVerdict time.Time
	stalled     bool // a whole timeout has passed with no verdict, so sending more would only add to the queue
}

func (t *tally) add(line int, result client.Result, timeout time.Duration) {
	t.outcomes[result.Verdict.Outcome]++
	if result.Verdict.Duplicate {
		t.duplicates++
	}
	switch {
	case result.Verdict.Outcome == "":
		if t.unstored == nil && !errors.Is(result.Err, client.ErrSkipped) && !errors.Is(result.Err, context.Canceled) {
			t.unstored = fmt.Errorf("line %d: %w", line, result.Err)
		}
	case result.Verdict.Outcome != client.Pending:
		t.lastVerdict = time.Now()
	case result.Err != nil && time.Since(t.lastVerdict) >= timeout:
		t.stalled = true
	}
}

func (t *tally) report(env *Env, waited bool) error {
	var parts []string
	unsent := t.rows
	for _, outcome := range []client.Outcome{client.Applied, client.Rejected, client.DeadLettered, client.Pending} {
		if n := t.outcomes[outcome]; n > 0 {
			parts, unsent = append(parts, fmt.Sprintf("%d %s", n, outcome)), unsent-n
		}
	}
	if unsent > 0 {
		parts = append(parts, fmt.Sprintf("%d not known to be stored", unsent))
	}
	summary := env.Printf
	if env.JSON {
		summary = env.Notef
	}
	summary("%s\n", strings.TrimSuffix(count(t.rows, "command")+": "+strings.Join(parts, ", "), ": "))

	if t.duplicates > 0 {
		env.Notef("%d of them had been sent before, and changed nothing now. New commands need a new --batch or new command ids.\n", t.duplicates)
	}
	if t.stalled {
		env.Notef("No verdict came in time: the commands are being retried, or no consumer is running.\n")
	}
	if unsent > 0 || waited && t.outcomes[client.Pending] > 0 {
		env.Notef("Run the same command again to finish. No row takes effect twice.\n")
	}
	switch {
	case t.unstored != nil:
		return t.unstored
	case unsent > 0, waited && t.outcomes[client.Applied] < t.rows:
		return program.ErrFinding
	}
	return nil
}

// count gives "1 row" or "2 rows".
func count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
