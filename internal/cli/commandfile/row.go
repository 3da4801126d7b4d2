package commandfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/settle/settle/client"
)

const rowShape = `{"aggregate": …, "command": …, "id": …, "body": {…}}`

func parseRow(raw json.RawMessage) (client.Command, error) {
	var command client.Command
	if raw[0] != '{' {
		return command, errors.New("a row must be an object like " + rowShape)
	}
	// Decoding into a struct would let the last of two keys win in silence.
	decoder := json.NewDecoder(bytes.NewReader(raw))
	_, _ = decoder.Token() // raw is a well-formed object, so no step fails
	seen := map[string]bool{}
	for decoder.More() {
		token, _ := decoder.Token()
		var value json.RawMessage
		_ = decoder.Decode(&value)

		key := strings.ToLower(fmt.Sprint(token))
		if key == "aggregate_id" { // as verdicts and dead letters call it
			key = "id"
		}
		if seen[key] {
			return command, fmt.Errorf("%q is given twice", key)
		}
		seen[key] = true
		if err := setField(&command, key, value); err != nil {
			return command, err
		}
	}
	for _, key := range []string{"aggregate", "command", "id"} {
		if !seen[key] {
			return command, fmt.Errorf("%q is missing: a row is like %s", key, rowShape)
		}
	}
	return command, nil
}

func setField(command *client.Command, key string, value json.RawMessage) (err error) {
	switch key {
	case "aggregate":
		command.Aggregate, err = text(value)
	case "command":
		command.Name, err = text(value)
	case "id":
		command.AggregateID, err = text(value)
	case "command_id":
		command.ID, err = text(value)
	case "correlation_id":
		command.CorrelationID, err = text(value)
	case "expected_version":
		command.ExpectedVersion, err = version(value)
	case "body":
		command.Body, err = body(value)
	default:
		return fmt.Errorf(`unknown key %.80q: a row has aggregate, command, id, body, command_id, correlation_id and expected_version, and the command's own fields go in "body"`, key)
	}
	if err != nil {
		return fmt.Errorf("%q %w", key, err)
	}
	return nil
}

var (
	wholeNumber   = regexp.MustCompile(`^-?\d+$`)
	escapedMarker = regexp.MustCompile(`(?i)\\ufffd|\x{fffd}`)
)

// text takes a whole number too, since exports write numeric ids that way.
func text(value json.RawMessage) (string, error) {
	if wholeNumber.Match(value) {
		return string(value), nil
	}
	var s string
	if json.Unmarshal(value, &s) != nil {
		return "", fmt.Errorf("must be a string, not %.40s", value)
	}
	if marks := strings.Count(s, "\uFFFD"); marks > 0 && marks > len(escapedMarker.FindAll(value, -1)) {
		return "", errors.New("has half of a surrogate pair")
	}
	return s, nil
}

func version(value json.RawMessage) (*int64, error) {
	if string(value) == "null" {
		return nil, nil //nolint:nilnil // No version is expected.
	}
	number := strings.Trim(string(value), `"`) // exports often quote every value
	if n, err := strconv.ParseInt(number, 10, 64); err == nil {
		return &n, nil
	}
	if f, err := strconv.ParseFloat(number, 64); err == nil && f == math.Trunc(f) && math.Abs(f) < 1<<53 {
		return new(int64(f)), nil
	}
	return nil, fmt.Errorf("must be a whole number, not %.40s", value)
}

// body drops only white space. Whether the rest suits the command is for the consumer to say.
func body(value json.RawMessage) (json.RawMessage, error) {
	if string(value) == "null" {
		return json.RawMessage("{}"), nil
	}
	if value[0] != '{' {
		return nil, fmt.Errorf("must be an object, not %.40s", value)
	}
	var compact bytes.Buffer
	err := json.Compact(&compact, value)
	return compact.Bytes(), err
}
