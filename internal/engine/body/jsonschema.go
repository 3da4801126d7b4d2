package body

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// A node is a JSON Schema, draft 2020-12.
type node struct {
	Dialect     string           `json:"$schema,omitempty"`
	Anchor      string           `json:"$anchor,omitempty"`
	Ref         string           `json:"$ref,omitempty"`
	Description string           `json:"description,omitempty"`
	Type        string           `json:"type,omitempty"`
	AnyOf       []*node          `json:"anyOf,omitempty"`
	Format      string           `json:"format,omitempty"`
	Pattern     string           `json:"pattern,omitempty"`
	Encoding    string           `json:"contentEncoding,omitempty"`
	Enum        []any            `json:"enum,omitempty"`
	Default     json.RawMessage  `json:"default,omitempty"`
	Minimum     json.Number      `json:"minimum,omitempty"`
	Maximum     json.Number      `json:"maximum,omitempty"`
	MinLength   int              `json:"minLength,omitempty"`
	MaxLength   int              `json:"maxLength,omitempty"`
	MinItems    int              `json:"minItems,omitempty"`
	MaxItems    int              `json:"maxItems,omitempty"`
	MinEntries  int              `json:"minProperties,omitempty"`
	MaxEntries  int              `json:"maxProperties,omitempty"`
	Items       *node            `json:"items,omitempty"`
	Properties  map[string]*node `json:"properties,omitempty"`
	Required    []string         `json:"required,omitempty"`
	Others      any              `json:"additionalProperties,omitempty"` // false or a *node
}

// JSONSchema renders s as a JSON Schema (draft 2020-12) of a clean body. The
// decoder also takes keys in another letter case, and null for an optional field.
func (s *Schema) JSONSchema() json.RawMessage { return s.render(renderer{docs: true}) }

// JSONSchemaAt is [Schema.JSONSchema] for a place in a larger document, such as
// "#/components/schemas/x". It names no dialect, and has no anchors, which draft 7 lacks.
func (s *Schema) JSONSchemaAt(pointer string) json.RawMessage {
	return s.render(renderer{docs: true, at: pointer})
}

// Fingerprint changes when what the schema accepts does, and not when a Go type
// or a description is renamed.
func (s *Schema) Fingerprint() string {
	sum := sha256.Sum256(s.render(renderer{}))
	return hex.EncodeToString(sum[:8])
}

func (s *Schema) render(r renderer) json.RawMessage {
	r.open = map[reflect.Type]*node{}
	root := r.node(s)
	if r.at == "" {
		root.Dialect = "https://json-schema.org/draft/2020-12/schema"
	} else {
		root.dropAnchors(r.at, map[string]string{})
	}
	out, err := json.Marshal(root)
	if err != nil {
		panic("body: a schema holds a default or bound that Of did not check: " + err.Error())
	}
	return out
}

var pointerEscapes = strings.NewReplacer("~", "~0", "/", "~1")

// dropAnchors makes each reference a JSON pointer. An anchor is always above its references.
func (n *node) dropAnchors(at string, pointers map[string]string) {
	if n == nil {
		return
	}
	if n.Anchor != "" {
		pointers["#"+n.Anchor], n.Anchor = at, ""
	}
	n.Ref = pointers[n.Ref]
	n.Items.dropAnchors(at+"/items", pointers)
	if others, ok := n.Others.(*node); ok {
		others.dropAnchors(at+"/additionalProperties", pointers)
	}
	for i, choice := range n.AnyOf {
		choice.dropAnchors(at+"/anyOf/"+strconv.Itoa(i), pointers)
	}
	for name, property := range n.Properties {
		property.dropAnchors(at+"/properties/"+url.PathEscape(pointerEscapes.Replace(name)), pointers)
	}
}

type renderer struct {
	at      string // the schema's place in a larger document, if it has one
	docs    bool
	open    map[reflect.Type]*node // the named types being rendered, for recursive ones to refer to
	anchors int
}

func (r *renderer) value(s *Schema) *node {
	n := r.node(s)
	takesAll := s.Kind == Any && n.Type == ""
	if !takesAll && (s.Nullable || s.Kind == Any && rewrite(s.Type, "null") == "null") {
		return &node{AnyOf: []*node{n, {Type: "null"}}}
	}
	return n
}

func (r *renderer) node(s *Schema) *node {
	if outer := r.open[s.Type]; outer != nil {
		if outer.Anchor == "" {
			r.anchors++
			outer.Anchor = "type" + strconv.Itoa(r.anchors)
		}
		return &node{Ref: "#" + outer.Anchor}
	}
	n := &node{Type: string(s.Kind), Minimum: s.Min, Maximum: s.Max}
	if s.Type.Name() != "" {
		r.open[s.Type] = n
		defer delete(r.open, s.Type)
	}
	switch s.Kind {
	case Object:
		r.fields(n, s)
	case Map:
		n.Type, n.Others, n.MinEntries, n.MaxEntries = "object", r.value(s.Elem), s.MinLength, s.MaxLength
	case Array:
		n.Items, n.MinItems, n.MaxItems = r.value(s.Elem), s.MinLength, s.MaxLength
	case String:
		n.MinLength, n.MaxLength = s.MinLength, s.MaxLength
		if s.Format == DateTime {
			n.Format = string(s.Format)
		}
		if s.Format == Base64 {
			n.Encoding = string(s.Format)
		}
		for _, value := range s.Enum {
			n.Enum = append(n.Enum, value)
		}
	case Integer:
		least, most := integerRange(s.Type)
		n.Minimum, n.Maximum = cmp.Or(s.Min, least), cmp.Or(s.Max, most)
		for _, value := range s.Enum {
			n.Enum = append(n.Enum, json.Number(value))
		}
	case Any:
		n.Type = ""
	case Number, Boolean:
	}
	if r.docs && (s.Kind == Any || s.Format == Text) { // a fingerprint must stay what earlier builds made it
		if known, ok := describeOpaque(s.Type); ok {
			n.Type, n.Format, n.Pattern = known.Type, known.Format, known.Pattern
		}
	}
	return n
}

func (r *renderer) fields(n *node, s *Schema) {
	n.Properties, n.Others = map[string]*node{}, false
	for _, f := range s.Fields {
		property := r.value(f.Schema)
		property.Default = f.Default
		if property.Pattern == decimalPattern || len(property.AnyOf) > 0 && property.AnyOf[0].Pattern == decimalPattern {
			property.Default = quoted(f.Default)
		}
		if r.docs {
			property.Description = f.Doc
		}
		n.Properties[f.Name] = property
		if f.Required {
			n.Required = append(n.Required, f.Name)
		}
	}
	slices.Sort(n.Required)
}
