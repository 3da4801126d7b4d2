package main

import (
	"go/types"
	"slices"
)

// A surface is what callers can reach of a module: the exported names of its
// public packages, and every type of the module that those mention.
type surface struct {
	module *module
	files  map[*types.Package]*file
}

func (s *surface) file(pkg *types.Package) *file {
	if s.files[pkg] == nil {
		s.files[pkg] = &file{surface: s, pkg: pkg, imports: map[string]string{}, decls: map[string]string{}}
	}
	return s.files[pkg]
}

func (s *surface) add(object types.Object) {
	if !s.module.owns(object.Pkg()) {
		return
	}
	f := s.file(object.Pkg())
	if _, seen := f.decls[object.Name()]; !seen {
		f.decls[object.Name()] = "" // a type may mention itself
		f.decls[object.Name()] = f.declaration(object)
	}
}

// reach adds the named types that the spelling of t mentions.
func (s *surface) reach(t types.Type) {
	switch t := t.(type) {
	case interface { // a defined type or an alias
		Obj() *types.TypeName
		TypeArgs() *types.TypeList
	}:
		s.add(t.Obj())
		for arg := range t.TypeArgs().Types() {
			s.reach(arg)
		}
	case *types.Map:
		s.reach(t.Key())
		s.reach(t.Elem())
	case interface{ Elem() types.Type }:
		s.reach(t.Elem())
	case *types.Signature:
		for param := range t.TypeParams().TypeParams() {
			s.reach(param.Constraint())
		}
		s.reach(t.Params())
		s.reach(t.Results())
	case *types.Tuple:
		for v := range t.Variables() {
			s.reach(v.Type())
		}
	case *types.Struct:
		for field := range t.Fields() {
			s.reach(field.Type())
		}
	case *types.Interface:
		for embedded := range t.EmbeddedTypes() {
			s.reach(embedded)
		}
		for method := range t.ExplicitMethods() {
			s.reach(method.Type())
		}
	case *types.Union:
		for term := range t.Terms() {
			s.reach(term.Type())
		}
	}
}

// seals reports whether an exported interface asks for an unexported method.
func seals(method *types.Func) bool {
	scope := method.Pkg().Scope()
	return slices.ContainsFunc(scope.Names(), func(name string) bool {
		object := scope.Lookup(name)
		if !object.Exported() || !types.IsInterface(object.Type()) {
			return false
		}
		found, _, _ := types.LookupFieldOrMethod(object.Type(), false, method.Pkg(), method.Name())
		return found != nil
	})
}
