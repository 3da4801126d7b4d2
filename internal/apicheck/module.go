package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// A module is the code as it is now. The standard library reads what the compiler
// made of it, so a new version of Go needs no new version of anything else.
type module struct {
	types.Importer
	path     string
	public   []string          // the import paths that are promised
	compiled map[string]string // the export data of those and their dependencies
}

func load(dir string) (*module, error) {
	paths, err := goList(dir, "-m")
	if err != nil {
		return nil, err
	}
	m := &module{path: paths[0], compiled: map[string]string{}}

	libraries, err := goList(dir, "-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, "./...")
	if err != nil {
		return nil, err
	}
	m.public = slices.DeleteFunc(libraries, func(path string) bool {
		elements := strings.Split(strings.TrimPrefix(path, m.path), "/")
		return slices.Contains(elements, "internal") || slices.Contains(elements, "examples")
	})

	exports, err := goList(dir, append([]string{"-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, m.public...)...)
	if err != nil {
		return nil, err
	}
	for _, line := range exports {
		path, file, _ := strings.Cut(line, " ")
		m.compiled[path] = file
	}
	m.Importer = importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		if !m.has(path) {
			return nil, fmt.Errorf("no public package uses %s any more", path)
		}
		return os.Open(m.compiled[path])
	})
	m.public = slices.DeleteFunc(m.public, func(path string) bool {
		pkg, err := m.Import(path) // whoever imports it next reports the error
		return err == nil && !slices.ContainsFunc(pkg.Scope().Names(), token.IsExported)
	})
	return m, nil
}

func (m *module) has(path string) bool { return m.compiled[path] != "" }

func (m *module) owns(pkg *types.Package) bool {
	return pkg != nil && strings.HasPrefix(pkg.Path()+"/", m.path+"/")
}

func goList(dir string, args ...string) (lines []string, err error) {
	cmd := exec.Command("go", append([]string{"list"}, args...)...) //nolint:noctx // nothing would cancel it
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("go list in %s: %w", dir, err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n"), nil
}
