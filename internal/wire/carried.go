package wire

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/settle/settle/errors"
)

// maxEventHeaderBytes limits the names and values of the headers that an application
// carries on to an event, so that they fit in [HeaderRoom] beside Settle's own.
const maxEventHeaderBytes = 1 << 10

// CheckHeaderName returns an error unless a header can have this name.
func CheckHeaderName(name string) error {
	outsideToken := func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r) }
	if name == "" || strings.ContainsFunc(name, outsideToken) {
		return fmt.Errorf("%.80q is not a valid header name", name)
	}
	return nil
}

// CheckCarriedName returns an error unless an application may carry a header of this name on to events and messages.
func CheckCarriedName(name string) error {
	hasPrefix := func(prefix string) bool { return strings.HasPrefix(strings.ToLower(name), prefix) }
	if hasName(readHeaders, name) || strings.EqualFold(name, "Status") || slices.ContainsFunc([]string{"settle-", "nats-", "ce-"}, hasPrefix) {
		return fmt.Errorf("the header %.80q belongs to Settle, NATS or CloudEvents", name)
	}
	return CheckHeaderName(name)
}

// CheckCarriedValue returns an invalid error unless a header's value would be published
// as it is. Size counts the names and values so far, this one included.
func CheckCarriedValue(name, value string, size int) error {
	switch {
	case size > maxEventHeaderBytes:
		return errors.Invalid("with %s, the carried headers are %d bytes, and the limit is %d", name, size, maxEventHeaderBytes)
	case !utf8.ValidString(value) || strings.ContainsFunc(value, unicode.IsControl) || value != strings.TrimSpace(value):
		return errors.Invalid("the header %s must be UTF-8 without control characters, or a space at one end", name)
	}
	return nil
}
