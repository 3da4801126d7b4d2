// Package examples_test keeps the manual's code the same as the examples', which
// the compiler and their own tests check.
package examples_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var goBlock = regexp.MustCompile("(?s)```go\n(.*?)```")

func read(t *testing.T, pattern string) string {
	t.Helper()
	names, _ := filepath.Glob(pattern)
	var all strings.Builder
	for _, name := range names {
		text, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		all.Write(text)
	}
	if all.Len() == 0 {
		t.Fatalf("nothing matches %s", pattern)
	}
	return all.String()
}

func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestTheManualsCodeIsInTheExamples(t *testing.T) {
	source := squeeze(read(t, "*/*.go"))
	for _, page := range []string{"tutorial.md", "read-models.md"} {
		blocks := goBlock.FindAllStringSubmatch(read(t, "../docs/"+page), -1)
		if len(blocks) == 0 {
			t.Errorf("%s has no code", page)
		}
		for _, block := range blocks {
			if !strings.Contains(source, squeeze(block[1])) {
				t.Errorf("no example has this code from %s:\n%s", page, block[1])
			}
		}
	}
}

// A reader who copies the tutorial's blocks must end up with the whole program.
func TestTheTutorialHasAllOfTheLibrary(t *testing.T) {
	var code strings.Builder
	for _, block := range goBlock.FindAllStringSubmatch(read(t, "../docs/tutorial.md"), -1) {
		code.WriteString(block[1])
	}
	names, _ := filepath.Glob("library/*.go")
	for _, name := range names {
		_, text, _ := strings.Cut(read(t, name), "package main")
		if !strings.Contains(squeeze(code.String()), squeeze(text)) {
			t.Errorf("the tutorial does not have all of %s", name)
		}
	}
}
