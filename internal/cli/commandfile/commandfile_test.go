package commandfile

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

const (
	open  = `{"aggregate":"account","command":"open","id":"zoë","body":{"owner":"Zoë"}}`
	pay   = `{"aggregate":"account","command":"deposit","id":"zoë","body":{"amount":100}}`
	clean = open + "\n" + pay + "\n" + pay + "\n"
)

func read(t *testing.T, file, batch string) (ids, problems []string) {
	t.Helper()
	for row := range Rows([]byte(file), batch) {
		if row.Err != nil {
			problems = append(problems, fmt.Sprintf("line %d: %v", row.Line, row.Err))
		} else {
			ids = append(ids, row.Command.ID)
		}
	}
	return ids, problems
}

func TestAFileGivesTheSameCommandsHoweverItIsSaved(t *testing.T) {
	want, _ := read(t, clean, "")
	if len(want) != 3 || want[1] == want[2] {
		t.Fatalf("two equal rows must be two commands: %v", want)
	}
	for name, file := range map[string]string{
		"mark":      byteOrderMark + clean,
		"CRLF":      strings.ReplaceAll(clean, "\n", "\r\n\r\n"),
		"CR":        strings.ReplaceAll(clean, "\n", "\r"),
		"array":     "[" + open + ",\n" + pay + "," + pay + ",]",
		"indented":  strings.NewReplacer("{", "{\n\t", ",", ",\n\t", ":", ": ").Replace(clean),
		"respelled": strings.NewReplacer("100", "1e2", "ë", `\u00eb`, "amount", "Amount", `"id"`, `"Aggregate_ID"`).Replace(clean),
	} {
		if got, problems := read(t, file, ""); !slices.Equal(got, want) || problems != nil {
			t.Errorf("%s: %v, %v", name, got, problems)
		}
	}
	if got, _ := read(t, pay+pay, ""); !slices.Equal(got, want[1:]) {
		t.Errorf("removing a row changed the others' ids: %v", got)
	}
	if got, _ := read(t, clean, "may"); got[0] == want[0] {
		t.Error("another batch gave the same id")
	}
}

func TestABadRowIsNamedByItsLine(t *testing.T) {
	for row, want := range map[string]string{
		`{"aggregate":"a","command":"c"}`: `line 3: "id" is missing`,
		`{"amount":1}`:                    `line 3: unknown key "amount"`,
		`{"id":"a","ID":"b"}`:             `line 3: "id" is given twice`,
		`{"id":"\ud800"}`:                 `line 3: "id" has half`,
		`{"body":"{}"}`:                   `line 3: "body" must be an object`,
		`{"expected_version":1.5}`:        `line 3: "expected_version" must be a whole number`,
		"{\n\"id\":\"zo\xeb\"}":           `line 4: the byte 0xEB is not UTF-8`,
		`{“id”:1}`:                        `line 3: not JSON: unexpected character '“'`,
		`{"id":"a"`:                       `line 3: the file ends before`,
		"[" + pay:                         `line 3: the array that starts on line 3 is not closed`,
		`// payroll`:                      `line 3: not JSON: JSON has no comments`,
		`7`:                               `line 3: a row must be an object`,
	} {
		if _, problems := read(t, open+"\r\n\r\n"+row, ""); len(problems) != 1 || !strings.HasPrefix(problems[0], want) {
			t.Errorf("%s: got %q, want %q", row, problems, want)
		}
	}
}
