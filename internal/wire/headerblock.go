package wire

import (
	"bytes"
	"maps"
	"slices"
	"strings"

	"github.com/settle/settle/errors"
)

// maskedValue stands for a header's value that a dead letter does not keep.
const maskedValue = "(masked)"

// readHeaders are the headers of a command that Settle reads. A dead
// letter keeps their values, because its redrive reads them again.
var readHeaders = []string{
	HeaderCommandID, HeaderExpectedVersion, HeaderReplyTo, HeaderCorrelationID, HeaderCausationID, HeaderTraceparent,
	HeaderRedrive, HeaderSubject, HeaderMsgID, HeaderWatermillUUID, HeaderContentType,
	HeaderCESpecVersion, HeaderCEID, HeaderCESource, HeaderCEType, HeaderCESubject, "ce-datacontenttype",
	HeaderCEExpectedVersion, HeaderCECorrelationID, HeaderCECausationID, HeaderCETraceparent,
	HeaderSourceSubject, HeaderSourceSequence, HeaderSourceTime, HeaderSourceProblem, "ce-time", "ce-dataschema",
}

func hasName(names []string, name string) bool {
	return slices.ContainsFunc(names, func(other string) bool { return strings.EqualFold(name, other) })
}

func keepsValue(name string, allowed []string) bool {
	return hasName(readHeaders, name) || hasName(allowed, name)
}

// EncodeHeaders writes headers as "Name: value\r\n" lines, sorted by name. It
// keeps the values of the headers that Settle reads or the application allows.
// Any other value may be a credential, and is masked.
func EncodeHeaders(headers map[string][]string, allowed []string) []byte {
	var out bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		for _, value := range headers[name] {
			if !keepsValue(name, allowed) {
				value = maskedValue
			}
			out.WriteString(name + ": " + value + "\r\n")
		}
	}
	return out.Bytes()
}

// MaskHeaders masks a block of header lines as [EncodeHeaders] would, even one
// that NATS cannot parse. A line with no name is masked whole, because it may be
// the rest of a value that had a line break.
func MaskHeaders(block []byte, allowed []string) []byte {
	var out bytes.Buffer
	for line := range strings.Lines(string(block)) {
		switch name, _, named := strings.Cut(line, ":"); {
		case !named:
			out.WriteString(maskedValue + "\r\n")
		case keepsValue(name, allowed):
			out.WriteString(strings.TrimRight(line, "\r\n") + "\r\n")
		default:
			out.WriteString(name + ": " + maskedValue + "\r\n")
		}
	}
	return out.Bytes()
}

// ShowHeaders returns a stored block's headers for an operator to see. It masks
// them again, since the build that stored them may have kept more.
func ShowHeaders(block []byte, allowed []string) map[string][]string {
	return parseHeaders(MaskHeaders(block, allowed))
}

// DecodeHeaders returns the headers whose values a stored block has kept. The
// masked ones are left out, so that no handler takes the mask for a value.
func DecodeHeaders(block []byte) map[string][]string {
	headers := parseHeaders(block)
	maps.DeleteFunc(headers, wasMasked)
	return headers
}

// CheckHeaders returns an error if a stored block cannot be read, or lacks the
// value of a header that the application has allowed since.
func CheckHeaders(block []byte, allowed []string) error {
	headers := parseHeaders(block)
	names := slices.Sorted(maps.Keys(headers))
	if !bytes.Equal(EncodeHeaders(headers, names), block) {
		return errors.Invalid("its headers cannot be read")
	}
	for _, name := range names {
		if hasName(allowed, name) && wasMasked(name, headers[name]) {
			return errors.Invalid("the value of header %s was not kept, because the application did not allow it then", name)
		}
	}
	return nil
}

func wasMasked(name string, values []string) bool {
	return slices.Contains(values, maskedValue) && !hasName(readHeaders, name)
}

func parseHeaders(block []byte) map[string][]string {
	headers := map[string][]string{}
	for line := range strings.SplitSeq(string(block), "\r\n") {
		if name, value, ok := strings.Cut(line, ": "); ok {
			headers[name] = append(headers[name], value)
		}
	}
	return headers
}
