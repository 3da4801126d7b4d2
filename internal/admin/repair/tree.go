package repair

import (
	"encoding/json"
	"strings"

	"github.com/settle/settle/internal/engine/body"
	"github.com/settle/settle/internal/engine/lossless"
)

const jsonSpace = " \t\r\n"

// A node is a JSON value that remembers how it was written. Scalars are never
// decoded and encoded again, so whatever is not mended stays exact.
type node struct {
	raw     string    // a scalar as written, or the bracket that opens a container
	members []*member // of an object or an array
	tail    string    // the white space before the closing bracket
}

// A member is an entry of an object, or an item of an array, which has no key.
type member struct {
	lead    string // the white space before it
	rawKey  string
	colon   string // with the white space around it
	value   *node
	removed bool
}

func (n *node) isObject() bool { return n.raw == "{" }
func (n *node) isArray() bool  { return n.raw == "[" }
func (n *node) isString() bool { return n.raw[0] == '"' }
func (n *node) isNull() bool   { return n.raw == "null" }
func (n *node) isNumber() bool { return n.raw[0] == '-' || isDigit(n.raw[0]) }

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

func (m *member) key() string { return unquote(m.rawKey) }

// unquote decodes a string that parse has accepted.
func unquote(raw string) string {
	if !strings.Contains(raw, `\`) {
		return raw[1 : len(raw)-1]
	}
	var text string
	_ = json.Unmarshal([]byte(raw), &text)
	return text
}

func quote(text string) string {
	data, _ := lossless.Marshal(text) // a string always encodes
	return string(data)
}

func (n *node) String() string { return string(n.appendTo(nil)) }

func (n *node) appendTo(out []byte) []byte {
	out = append(out, n.raw...)
	if !n.isObject() && !n.isArray() {
		return out
	}
	start := len(out)
	for _, m := range n.members {
		switch {
		case m.removed:
			continue
		case len(out) == start:
			out = append(out, n.members[0].lead...)
		default:
			out = append(append(out, ','), m.lead...)
		}
		out = m.value.appendTo(append(append(out, m.rawKey...), m.colon...))
	}
	if n.isArray() {
		return append(append(out, n.tail...), ']')
	}
	return append(append(out, n.tail...), '}')
}

// walk visits n and every value within it.
func (n *node) walk(visit func(*node)) {
	visit(n)
	for _, m := range n.members {
		m.value.walk(visit)
	}
}

// parse reads one strict JSON value of any kind, and lets keys repeat. It
// returns nil for anything else.
func parse(text string) *node {
	if !json.Valid([]byte(text)) {
		return nil
	}
	p := treeParser{rest: text, sound: true}
	p.space()
	if root := p.value(1); p.sound {
		return root
	}
	return nil
}

// A treeParser reads what json.Valid has accepted, and checks what that leaves
// out: depth, UTF-8 and surrogate pairs.
type treeParser struct {
	rest  string
	sound bool
}

func (p *treeParser) take(n int) (taken string) {
	taken, p.rest = p.rest[:n], p.rest[n:]
	return taken
}

func (p *treeParser) space() string {
	return p.take(len(p.rest) - len(strings.TrimLeft(p.rest, jsonSpace)))
}

func (p *treeParser) text() string {
	end := 1
	for ; p.rest[end] != '"'; end++ {
		if p.rest[end] == '\\' {
			end++
		}
	}
	raw := p.take(end + 1)
	if _, ok := body.Canonical([]byte(raw)); !ok {
		p.sound = false
	}
	return raw
}

func (p *treeParser) value(depth int) *node {
	switch p.rest[0] {
	case '"':
		return &node{raw: p.text()}
	case '{', '[':
		p.sound = p.sound && depth <= body.MaxDepth
		return p.container(depth)
	}
	if end := strings.IndexAny(p.rest, ",]}"+jsonSpace); end >= 0 {
		return &node{raw: p.take(end)}
	}
	return &node{raw: p.take(len(p.rest))}
}

func (p *treeParser) container(depth int) *node {
	n := &node{raw: p.take(1)}
	for p.sound {
		space := p.space()
		switch p.rest[0] {
		case '}', ']':
			p.take(1)
			n.tail = space
			return n
		case ',':
			p.take(1)
			space = p.space()
		}
		m := &member{lead: space}
		if n.isObject() {
			m.rawKey = p.text()
			m.colon = p.space() + p.take(1) + p.space()
		}
		m.value = p.value(depth + 1)
		n.members = append(n.members, m)
	}
	return n
}
