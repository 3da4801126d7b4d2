package main

import (
	"fmt"
	"go/constant"
	"go/format"
	"go/types"
	"maps"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/tools/txtar"
)

const preface = `The Go API that Settle promises, as written by ".ci/api -write". Do not edit it.
Unexported and internal types appear only as far as callers can reach them.

`

// declare returns the baseline of a module: an archive with a file for each package.
func declare(m *module) ([]byte, error) {
	s := &surface{module: m, files: map[*types.Package]*file{}}
	for _, path := range m.public {
		pkg, err := m.Import(path)
		if err != nil {
			return nil, err
		}
		scope := pkg.Scope()
		for _, name := range scope.Names() {
			if object := scope.Lookup(name); object.Exported() {
				s.add(object)
			}
		}
	}
	archive := txtar.Archive{Comment: []byte(preface)}
	for pkg, f := range s.files {
		source, err := f.source()
		if err != nil {
			return nil, fmt.Errorf("declare %s: %w", pkg.Path(), err)
		}
		archive.Files = append(archive.Files, txtar.File{Name: pkg.Path(), Data: source})
	}
	slices.SortFunc(archive.Files, func(a, b txtar.File) int { return strings.Compare(a.Name, b.Name) })
	return txtar.Format(&archive), nil
}

// A file is the declarations of one package.
type file struct {
	*surface
	pkg     *types.Package
	imports map[string]string // paths by name
	decls   map[string]string // text by name
}

func (f *file) source() ([]byte, error) {
	text := fmt.Appendf(nil, "package %s\n\n", f.pkg.Name())
	for _, name := range slices.Sorted(maps.Keys(f.imports)) {
		text = fmt.Appendf(text, "import %s %q\n", name, f.imports[name])
	}
	for _, name := range slices.Sorted(maps.Keys(f.decls)) {
		text = fmt.Appendf(text, "\n%s\n", f.decls[name])
	}
	return format.Source(text)
}

func (f *file) declaration(object types.Object) string {
	switch object := object.(type) {
	case *types.Const:
		return "const " + object.Name() + f.constant(object)
	case *types.Func:
		return "func " + f.function(object)
	case *types.TypeName:
		if alias, ok := object.Type().(*types.Alias); ok {
			return "type " + object.Name() + f.typeParams(alias.TypeParams()) + " = " + f.name(alias.Rhs())
		}
		return f.definition(object.Type().(*types.Named))
	default:
		return "var " + object.Name() + " " + f.name(object.Type())
	}
}

func (f *file) constant(c *types.Const) string {
	value := c.Val().ExactString()
	if c.Val().Kind() == constant.Float {
		value = fmt.Sprintf("%s.0 / %s", constant.Num(c.Val()), constant.Denom(c.Val()))
	}
	basic, ok := c.Type().(*types.Basic)
	if !ok || basic.Info()&types.IsUntyped == 0 {
		return " " + f.name(c.Type()) + " = " + value
	}
	if basic.Kind() == types.UntypedRune {
		r, _ := constant.Int64Val(c.Val())
		value = strconv.QuoteRune(rune(r))
	}
	return " = " + value
}

func (f *file) definition(t *types.Named) string {
	text := "type " + t.Obj().Name() + f.typeParams(t.TypeParams()) + " "
	switch underlying := t.Underlying().(type) {
	case *types.Struct:
		text += f.structure(underlying)
	case *types.Interface:
		text += f.methodSet(underlying)
	default:
		text += f.name(underlying)
	}
	var methods []string
	for method := range t.Methods() {
		if method.Exported() || seals(method) {
			methods = append(methods, "\nfunc ("+f.name(method.Signature().Recv().Type())+") "+f.function(method))
		}
	}
	slices.Sort(methods)
	return text + "\n" + strings.Join(methods, "")
}

// structure keeps of the unexported fields only what callers can notice: what
// they promote, and whether they allow ==.
func (f *file) structure(t *types.Struct) string {
	var fields, hidden string
	for field := range t.Fields() {
		switch {
		case field.Embedded():
			fields += f.name(field.Type()) + "\n"
		case field.Exported():
			fields += field.Name() + " " + f.name(field.Type()) + "\n"
		case !types.Comparable(field.Type()):
			hidden = "_ [0]func()\n"
		case hidden == "":
			hidden = "_ struct{}\n"
		}
	}
	return "struct {\n" + fields + hidden + "}"
}

func (f *file) methodSet(t *types.Interface) string {
	var lines []string
	for embedded := range t.EmbeddedTypes() {
		lines = append(lines, f.name(embedded)+"\n")
	}
	for method := range t.ExplicitMethods() {
		lines = append(lines, f.function(method)+"\n")
	}
	return "interface {\n" + strings.Join(lines, "") + "}"
}

func (f *file) function(fn *types.Func) string {
	if !fn.Exported() {
		return fn.Name() + "()" // callers cannot see its signature
	}
	return fn.Name() + strings.TrimPrefix(f.name(fn.Type()), "func")
}

func (f *file) typeParams(list *types.TypeParamList) string {
	if list.Len() == 0 {
		return ""
	}
	var params []string
	for param := range list.TypeParams() {
		params = append(params, param.Obj().Name()+" "+f.name(param.Constraint()))
	}
	return "[" + strings.Join(params, ", ") + ",]" // the comma tells [T *U] from a length
}

// name spells a type, and sees to it that all it mentions is declared or imported.
func (f *file) name(t types.Type) string {
	f.reach(t)
	return types.TypeString(t, func(pkg *types.Package) string {
		if pkg == f.pkg {
			return ""
		}
		name := pkg.Name()
		for f.imports[name] != "" && f.imports[name] != pkg.Path() {
			name += "_"
		}
		f.imports[name] = pkg.Path()
		return name
	})
}
