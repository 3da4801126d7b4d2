package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/tools/txtar"
)

const released = `
-- go.mod --
module example.com/m

go 1.26.0
-- m.go --
package m

import (
	"io"
	"time"

	"example.com/m/internal/core"
)

const (
	Limit = 10
	Third = 1.0 / 3
	Whole = 2.0
	Comma = ','
	Wait  = time.Second
)

var Default = &Options{}

func Open(name string) error { return nil }
func Close()                 {}

func First[T any, S ~[]T](s S) T { return s[0] }

type Store interface {
	io.Closer
	Get(key string) map[string][]*result
}

type result struct{ Found bool }

type Options struct {
	common
	Size   int
	secret int
}

type common struct{ Verbose bool }

type Box[T comparable] struct{ v []T }

func (b *Box[T]) Put(v T) {}

type Option interface{ apply(*Options) }

type Quiet struct{}

func (Quiet) apply(*Options) {}

type Part = core.Part
-- internal/core/core.go --
package core

type Part struct{ Name string }

func Helper() {}
-- extra/extra.go --
package extra

func Extra() {}
-- examples/shop/shop.go --
package shop

func Sample() {}
`

func TestCheck(t *testing.T) {
	t.Parallel()
	baseline := filepath.Join(t.TempDir(), "baseline.txt")
	if err := write(extract(t, released), baseline); err != nil {
		t.Fatal(err)
	}
	const broken, added = "INCOMPATIBLE: example.com/m", "compatible: example.com/m"
	for _, test := range []struct{ name, from, to, want string }{
		{"removed function", "func Close()", "func shut()", broken + ": Close: removed"},
		{"changed signature", "Open(name string)", "Open(name string, more ...int)", broken + ": Open: changed"},
		{"method added to an interface", "io.Closer", "io.Closer; Flush()", broken + ": Store.Flush: added"},
		{"removed package", "-- extra/", "-- internal/extra/", broken + "/extra: removed"},
		{"changed constant", "Limit = 10", "Limit = 11", broken + ": Limit: value changed"},
		{"narrower constraint", "First[T any", "First[T comparable", broken + ": First: changed"},
		{"method of a generic type", "Put(v T)", "Put(v *T)", broken + ": (*Box[T]).Put: changed"},
		{"promoted field", "Verbose bool", "Verbose int", broken + ": Options.Verbose: changed"},
		{"field of an unexported type", "Found bool", "found bool", broken + ": result.Found: removed"},
		{"field behind an alias", "Name string", "Title string", broken + "/internal/core: Part.Name: removed"},
		{"no longer comparable", "secret int", "secret []int", broken + ": Options: old is comparable, new is not"},
		{"no longer an option", "(Quiet) apply", "(Quiet) use", broken + ": Quiet: no longer implements Option"},

		{"added function", "func Close()", "func New() {}\nfunc Close()", added + ": New: added"},
		{"added field", "Size   int", "Size, Depth int", added + ": Options.Depth: added"},
		{"added package", "-- extra/", "-- more/more.go --\npackage more\nvar X int\n-- extra/", added + "/more: added"},

		{"renamed parameter", "Open(name", "Open(path", ""},
		{"unexported field", "secret int", "hidden string", ""},
		{"internal function", "Helper", "Assistant", ""},
		{"example", "Sample", "Specimen", ""},
	} {
		t.Run(test.name, func(t *testing.T) {
			t.Parallel()
			if strings.Count(released, test.from) != 1 {
				t.Fatalf("%q must occur once", test.from)
			}
			var out strings.Builder
			err := check(&out, extract(t, strings.Replace(released, test.from, test.to, 1)), baseline)
			if (err != nil) != strings.HasPrefix(test.want, broken) || !strings.Contains(out.String(), test.want) || test.want == "" && out.Len() > 0 {
				t.Errorf("want %q, got error %v and:\n%s", test.want, err, &out)
			}
		})
	}
}

func TestEmptyBaselineFails(t *testing.T) {
	t.Parallel()
	err := check(t.Output(), extract(t, released), os.DevNull)
	if err == nil || !strings.Contains(err.Error(), "declares no package") {
		t.Errorf("got %v", err)
	}
}

func extract(t *testing.T, archive string) string {
	t.Helper()
	files, err := txtar.FS(txtar.Parse([]byte(archive)))
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if err := os.CopyFS(dir, files); err != nil {
		t.Fatal(err)
	}
	return dir
}
