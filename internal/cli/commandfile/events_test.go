package commandfile

import (
	"errors"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

const opened = `{"aggregate":"account","id":"7","version":1,"event":"opened","time":"2019-03-01T09:30:00Z","data":{}}`

func TestAnEventIsTheSameHoweverItWasExported(t *testing.T) {
	want := slices.Collect(Events(strings.NewReader(opened)))[0]
	for _, change := range [][2]string{
		{`"7"`, `7`},
		{`:1,`, `:"1",`},
		{`:1,`, `:1.0,`},
		{`"event"`, `"Event"`},
		{`,"data":{}`, ``},
		{`{}`, `null`},
		{`T09:30:00Z`, ` 10:30:00+01`},
		{`T09:30:00Z`, `T04:30:00.000-0500`},
		{`{}`, `{},"event_id":null,"correlation_id":"","schema_version":null`},
	} {
		got := slices.Collect(Events(strings.NewReader(strings.Replace(opened, change[0], change[1], 1))))[0]
		got.Event.Time = got.Event.Time.UTC()
		if got.Err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("with %s: %+v", change[1], got)
		}
	}
}

func TestLinesAreCountedAcrossTheWindow(t *testing.T) {
	const blankLines = maxRowBytes + 1 // with the space before them, the first window ends inside a CRLF
	rows := slices.Collect(Events(strings.NewReader(" " + strings.Repeat("\r\n", blankLines) + opened + "\n" + opened)))
	if len(rows) != 2 || rows[1].Line != blankLines+2 || rows[1].Err != nil {
		t.Fatalf("%+v", rows)
	}
}

func TestAFileThatCannotBeReadToItsEndIsNotTakenForAShortOne(t *testing.T) {
	for want, text := range map[string]io.Reader{
		"over the limit": strings.NewReader(`{"data":"` + strings.Repeat("x", 2*maxRowBytes)),
		"bad sector":     io.MultiReader(strings.NewReader(opened), iotest.ErrReader(errors.New("bad sector"))),
	} {
		rows := slices.Collect(Events(text))
		if last := rows[len(rows)-1]; last.Err == nil || !strings.Contains(last.Err.Error(), want) {
			t.Errorf("%s: %v", want, last.Err)
		}
	}
}
