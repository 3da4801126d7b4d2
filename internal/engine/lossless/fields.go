package lossless

import (
	"cmp"
	"reflect"
	"slices"
	"strings"
	"unicode"
)

// A Field is a field of a struct, or of a struct embedded in it. Its Index is
// the whole path from the outer struct.
type Field struct {
	reflect.StructField
	Key  string // the name in its tag, or else its Go name
	Path string // its Go name, after those of the embedded structs that hold it

	lost          string // why JSON leaves the field out, and what to do; empty if JSON sees it
	unsettable    string // the Path of an embedded pointer above the field that a decoder cannot set
	behindPointer bool
}

// Fields lists the fields of a struct that JSON sees, in the order of declaration.
func Fields(t reflect.Type) []Field {
	return slices.DeleteFunc(walkFields(t), func(f Field) bool { return f.lost != "" || f.unsettable != "" })
}

// walkFields lists every field that holds data and is not tagged json:"-".
func walkFields(t reflect.Type) []Field { return flatten(t, Field{}, []reflect.Type{t}) }

func flatten(t reflect.Type, parent Field, outer []reflect.Type) []Field {
	var all []Field
	for source := range t.Fields() {
		if isIgnored(source) {
			continue
		}
		tagged, _, _ := strings.Cut(source.Tag.Get("json"), ",")
		f := parent
		f.StructField, f.Key = source, cmp.Or(tagged, source.Name)
		f.Index, f.Path = slices.Concat(parent.Index, source.Index), strings.TrimPrefix(parent.Path+"."+source.Name, ".")
		inner := f.Type
		if inner.Kind() == reflect.Pointer {
			inner = inner.Elem()
		}
		embedsStruct := f.Anonymous && inner.Kind() == reflect.Struct
		if embedsStruct && inner != f.Type && !f.IsExported() {
			f.unsettable = f.Path
		}
		switch {
		case !embedsStruct && !f.IsExported():
			f.lost = "JSON would lose this unexported field; export it"
		case embedsStruct && tagged == "" && slices.Contains(outer, inner):
			f.lost = "JSON would lose a struct that is embedded in itself; give the field a name"
		case embedsStruct && tagged == "":
			f.behindPointer = f.behindPointer || inner != f.Type
			all = append(all, flatten(inner, f, append(slices.Clip(outer), inner))...)
			continue
		}
		all = append(all, f)
	}
	return all
}

// isIgnored reports whether a field is meant to be left out, or has nothing to lose.
func isIgnored(f reflect.StructField) bool {
	isMarker := f.Type.Size() == 0 && !f.IsExported() && !f.Anonymous
	isEmptyEmbedded := f.Anonymous && f.Tag.Get("json") == "" && f.Type.Kind() == reflect.Struct && f.Type.NumField() == 0
	return f.Tag.Get("json") == "-" || f.Name == "_" || isMarker || isEmptyEmbedded
}

// writtenName is Key, unless encoding/json ignores that name for its characters.
func (f Field) writtenName() string {
	invalid := func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("!#$%&()*+-./:;<=>?@[]^_{|}~ ", r)
	}
	if strings.ContainsFunc(f.Key, invalid) {
		return f.Name
	}
	return f.Key
}

func (f Field) hasOption(option string) bool {
	return slices.Contains(strings.Split(f.Tag.Get("json"), ",")[1:], option)
}
