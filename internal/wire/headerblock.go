package wire

import (
	"bytes"
	"maps"
	"slices"
	"strings"
)

var credentialHeaders = []string{"Authorization", "Proxy-Authorization", "Cookie", "X-Api-Key"}

// EncodeHeaders writes headers as "Name: value\r\n" lines, sorted by name. It
// masks well-known credentials, unless they are allowed and a redrive needs them.
func EncodeHeaders(headers map[string][]string, allowed []string) []byte {
	var out bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		is := func(other string) bool { return strings.EqualFold(name, other) }
		masked := slices.ContainsFunc(credentialHeaders, is) && !slices.ContainsFunc(allowed, is)
		for _, value := range headers[name] {
			if masked {
				value = "(masked)"
			}
			out.WriteString(name + ": " + value + "\r\n")
		}
	}
	return out.Bytes()
}

// DecodeHeaders is the inverse of [EncodeHeaders].
func DecodeHeaders(block []byte) map[string][]string {
	headers := map[string][]string{}
	for line := range strings.SplitSeq(string(block), "\r\n") {
		if name, value, ok := strings.Cut(line, ": "); ok {
			headers[name] = append(headers[name], value)
		}
	}
	return headers
}
