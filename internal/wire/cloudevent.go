package wire

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"maps"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/settle/settle/errors"
)

const (
	// CESpecVersion is the version of CloudEvents that Settle reads and writes.
	CESpecVersion = "1.0"

	// CEMarkerKey is the JSON key that marks a structured-mode event.
	CEMarkerKey = "specversion"

	// CEStructuredType is the content type of a structured-mode event.
	CEStructuredType = "application/cloudevents+json"
)

// ErrCEFormat means a batch of CloudEvents, or an event in another format than JSON.
var ErrCEFormat = errors.Invalid("this CloudEvents format is not supported: send one event at a time, as %s", CEStructuredType)

// A Message is the headers and the body of a command, from NATS or HTTP.
type Message struct {
	Headers map[string][]string
	Body    []byte

	// Structured says that Body is the data of a structured-mode CloudEvent,
	// whose attributes were added to Headers.
	Structured bool
}

// ToBinaryMode turns a structured-mode CloudEvent into the same event in binary
// mode, so that [ReadEnvelope] reads both alike. Any other message is returned as
// it is. With an error, the body is the one given.
//
// The content type marks structured mode. Over NATS it may be missing, as it is
// from the Go SDK, so byBody lets the key "specversion" mark it too, unless a
// header says that the body is a command already.
func ToBinaryMode(headers map[string][]string, body []byte, byBody bool) (Message, error) {
	m := Message{Headers: headers, Body: body}
	var room [8]field
	h := appendFields(room[:0], headers)
	contentType, _ := h.get(HeaderContentType)
	labelled := mediaType(contentType) == CEStructuredType
	if !labelled {
		if strings.HasPrefix(mediaType(contentType), "application/cloudevents") {
			return m, ErrCEFormat
		}
		if !byBody || h.has(HeaderCommandID) || h.has(HeaderCESpecVersion) || !bytes.Contains(body, []byte(`"`+CEMarkerKey+`"`)) {
			return m, nil
		}
	}
	var members map[string]json.RawMessage
	err := json.Unmarshal(bytes.TrimPrefix(body, []byte("\uFEFF")), &members)
	maps.DeleteFunc(members, func(_ string, value json.RawMessage) bool { return string(value) == "null" })
	switch {
	case !labelled && members[CEMarkerKey] == nil:
		return m, nil
	case err != nil:
		return m, errors.Invalid("the CloudEvent is not a JSON object: %w", err)
	}

	m.Headers = withAttributes(headers, members)
	if _, err := ReadCloudEvent(m.Headers); err != nil {
		return m, err
	}
	data, err := dataOf(members)
	if err != nil {
		return m, err
	}
	m.Body, m.Structured = data, true
	return m, nil
}

func mediaType(contentType string) string {
	name, _, _ := strings.Cut(contentType, ";")
	return strings.ToLower(strings.TrimSpace(name))
}

var attributeName = regexp.MustCompile(`^[a-z0-9]+$`)

// withAttributes returns a copy of headers whose ce- headers are the event's attributes.
func withAttributes(headers map[string][]string, members map[string]json.RawMessage) map[string][]string {
	out := map[string][]string{}
	for name, values := range headers {
		if !strings.HasPrefix(strings.ToLower(name), "ce-") {
			out[name] = values
		}
	}
	for name, value := range members {
		if name != "data" && attributeName.MatchString(name) {
			out["ce-"+name] = []string{EscapeAttribute(textOf(value))}
		}
	}
	return out
}

// textOf returns the content of a JSON string, and any other value as it is written.
func textOf(value json.RawMessage) string {
	var text string
	if json.Unmarshal(value, &text) != nil {
		return string(value)
	}
	return text
}

// dataOf returns a structured event's data. JSON keeps its bytes, so that numbers stay exact.
func dataOf(members map[string]json.RawMessage) ([]byte, error) {
	data, encoded := members["data"], members["data_base64"]
	dataType := mediaType(textOf(members["datacontenttype"]))
	switch {
	case data != nil && encoded != nil:
		return nil, errors.Invalid("the CloudEvent has both data and data_base64")
	case encoded != nil:
		decoded, err := base64.StdEncoding.DecodeString(textOf(encoded))
		if err != nil {
			return nil, errors.Invalid("the CloudEvent's data_base64: %w", err)
		}
		return decoded, nil
	case data != nil && (dataType == "" || strings.HasSuffix(dataType, "json")):
		return data, nil
	}
	return []byte(textOf(data)), nil
}

// A CloudEvent holds the attributes that can address a command.
type CloudEvent struct{ Type, Subject string }

// ReadCloudEvent checks that headers have the attributes that every event needs.
func ReadCloudEvent(headers map[string][]string) (CloudEvent, error) {
	h := appendFields(nil, headers)
	if version, err := h.attribute(HeaderCESpecVersion); version != CESpecVersion || err != nil {
		return CloudEvent{}, cmp.Or(err, errors.Invalid("the CloudEvent's specversion must be %s, not %.20q", CESpecVersion, version))
	}
	for _, name := range []string{HeaderCEID, HeaderCESource, HeaderCEType} {
		if value, err := h.attribute(name); value == "" || err != nil {
			return CloudEvent{}, cmp.Or(err, errors.Invalid("the CloudEvent has no %s", strings.TrimPrefix(name, "ce-")))
		}
	}
	eventType, _ := h.attribute(HeaderCEType) // checked above
	subject, err := h.attribute(HeaderCESubject)
	return CloudEvent{Type: eventType, Subject: subject}, err
}

// EscapeAttribute percent-encodes an attribute for a ce- header, as the HTTP and NATS bindings require.
func EscapeAttribute(value string) string {
	return percentEncode(value, func(c byte) bool { return c <= ' ' || c > '~' || c == '"' || c == '%' })
}

var quotedPair = regexp.MustCompile(`\\(.)`)

// attribute reads a ce- header by the bindings: it unquotes the value, and then
// percent-decodes it once. A value that no encoder could have written, such as
// the Go SDK's "100%", stands for itself.
func (h fields) attribute(name string) (string, error) {
	value, err := h.get(name)
	if len(value) >= 2 && value[0] == '"' && value[len(value)-1] == '"' {
		value = quotedPair.ReplaceAllString(value[1:len(value)-1], "$1")
	}
	if decoded, decodeErr := url.PathUnescape(value); decodeErr == nil && utf8.ValidString(decoded) {
		value = decoded
	}
	return value, err
}

// cloudEventID returns the command id that an event's source and id give, or "" if it lacks either.
func (h fields) cloudEventID() (string, error) {
	source, sourceErr := h.attribute(HeaderCESource)
	id, idErr := h.attribute(HeaderCEID)
	if source == "" || id == "" {
		return "", nil
	}
	pair := normalizeSource(source) + " " + id // a normalized source has no space
	fitsHeader := pair == strings.TrimSpace(pair) && !strings.ContainsFunc(pair, unicode.IsControl)
	if len(pair) > MaxIDBytes || !fitsHeader {
		sum := sha256.Sum256([]byte(pair))
		pair = "ce-" + hex.EncodeToString(sum[:16])
	}
	return pair, cmp.Or(sourceErr, idErr)
}

var uriStart = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+.-]*:)?(?:(//(?:[^/?#@]*@)?)([^/?#]*))?`)

// normalizeSource gives every spelling of a URI one form: the scheme and host in
// lower case, and escapes only for the bytes that a URI cannot hold.
//
// It first decodes until no escape is left. The Go SDK does not escape its
// headers, so a source from it has been decoded once more than the same source
// from any other sender, and nothing tells the two apart.
func normalizeSource(source string) string {
	plain := make([]byte, 0, len(source))
	for i := range len(source) {
		plain = append(plain, source[i])
		for n := len(plain); n >= 3 && plain[n-3] == '%'; n -= 2 {
			c, err := strconv.ParseUint(string(plain[n-2:]), 16, 8)
			if err != nil {
				break
			}
			plain = append(plain[:n-3], byte(c))
		}
	}
	uri := percentEncode(string(plain), func(c byte) bool { return c <= ' ' || c > '~' || strings.IndexByte("\"%<>\\^`{|}", c) >= 0 })
	start := uriStart.FindStringSubmatch(uri)
	scheme, user, host := start[1], start[2], start[3]
	return strings.ToLower(scheme) + user + strings.ToLower(host) + uri[len(start[0]):]
}
