package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"

	"golang.org/x/tools/txtar"
)

// A baseline imports the packages as they were promised, and other modules'
// packages as they are now.
type baseline struct {
	sources map[string][]byte // by import path
	checked map[string]*types.Package
	others  types.Importer
}

func parseBaseline(text []byte, others types.Importer) *baseline {
	b := &baseline{sources: map[string][]byte{}, checked: map[string]*types.Package{}, others: others}
	for _, file := range txtar.Parse(text).Files {
		b.sources[file.Name] = file.Data
	}
	return b
}

func (b *baseline) Import(path string) (*types.Package, error) {
	if b.sources[path] == nil {
		return b.others.Import(path)
	}
	if pkg := b.checked[path]; pkg != nil {
		return pkg, nil
	}
	fset := token.NewFileSet()
	file, err := parser.ParseFile(fset, path, b.sources[path], parser.SkipObjectResolution)
	if err != nil {
		return nil, err
	}
	for _, decl := range file.Decls {
		if f, ok := decl.(*ast.FuncDecl); ok {
			f.Body = &ast.BlockStmt{} // a generic function must have one
		}
	}
	config := types.Config{Importer: b, IgnoreFuncBodies: true}
	pkg, err := config.Check(path, fset, []*ast.File{file}, nil)
	if err != nil {
		return nil, err
	}
	b.checked[path] = pkg
	return pkg, nil
}
