// Apicheck fails if a module's exported API has changed in a way that could stop
// a caller from compiling. Run it as .ci/api.
//
// The judge is apidiff. Its own baselines are binary and only last for a few
// versions of Go, so this one is Go source: declarations without bodies.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
)

func main() {
	dir := flag.String("module", "../..", "the module's `directory`")
	baseline := flag.String("baseline", "baseline.txt", "the `file` that holds the promised API")
	rewrite := flag.Bool("write", false, "make the present API the promised one")
	flag.Parse()

	var err error
	switch {
	case flag.NArg() > 0:
		err = fmt.Errorf("unexpected argument %q: the usage is .ci/api [-write]", flag.Arg(0))
	case *rewrite:
		err = write(*dir, *baseline)
	default:
		err = check(os.Stdout, *dir, *baseline)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "apicheck:", err)
		os.Exit(1)
	}
}

func check(out io.Writer, dir, baseline string) error {
	promised, err := os.ReadFile(baseline)
	if err != nil {
		return err
	}
	m, err := load(dir)
	if err != nil {
		return err
	}
	broken, added, err := compare(promised, m)
	if err != nil {
		return err
	}
	for _, change := range added {
		fmt.Fprintln(out, "compatible:", change)
	}
	for _, change := range broken {
		fmt.Fprintln(out, "INCOMPATIBLE:", change)
	}
	if len(broken) > 0 {
		return errors.New("the exported API has changed incompatibly: keep the old form, and add the new one beside it (see CONTRIBUTING.md)")
	}
	return nil
}

func write(dir, baseline string) error {
	m, err := load(dir)
	if err != nil {
		return err
	}
	text, err := declare(m)
	if err != nil {
		return err
	}
	// Whatever the text left out would go unguarded.
	broken, added, err := compare(text, m)
	if err != nil {
		return err
	}
	if lost := slices.Concat(broken, added); len(lost) > 0 {
		return fmt.Errorf("a baseline cannot express this API yet:\n%s", strings.Join(lost, "\n"))
	}
	return os.WriteFile(baseline, text, 0o644) //nolint:gosec // it is source code
}

// compare lists the incompatible and the compatible changes since a baseline.
func compare(text []byte, m *module) (broken, added []string, err error) {
	promised := parseBaseline(text, m)
	if len(promised.sources) == 0 {
		return nil, nil, errors.New("the baseline declares no package")
	}
	for path := range promised.sources {
		before, err := promised.Import(path)
		if err != nil {
			return nil, nil, fmt.Errorf("the baseline does not compile: %w", err)
		}
		if !m.has(path) {
			broken = append(broken, path+": removed")
			continue
		}
		now, err := m.Import(path)
		if err != nil {
			return nil, nil, err
		}
		for _, change := range apidiff.Changes(before, now).Changes {
			switch message := path + ": " + change.Message; {
			case !change.Compatible:
				broken = append(broken, message)
			case slices.Contains(m.public, path): // the baseline has only the exposed part of others
				added = append(added, message)
			}
		}
	}
	for _, path := range m.public {
		if promised.sources[path] == nil {
			added = append(added, path+": added")
		}
	}
	slices.Sort(broken)
	slices.Sort(added)
	return broken, added, nil
}
