package journal

import (
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
)

// digestBytes is how much of the SHA-256 is kept in each row.
const digestBytes = 16

// InputDigest is a digest of everything that the handler saw: the command's
// identity, name, body, headers and time, the versions read, and the lookups.
// It differs from Digest if the stored row has been altered, and stays the same
// when the body is erased. Its input is a stored format.
func (e *Entry) InputDigest() []byte {
	bodySum := e.BodyDigest
	if e.Body != nil {
		sum := sha256.Sum256(e.Body)
		bodySum = sum[:]
	}
	var room [256]byte
	b := append(room[:0], bodySum...)
	b = appendTexts(b, e.Stream.Aggregate, e.Stream.ID, e.CommandID, e.Command)
	b = binary.AppendVarint(b, e.Time.UnixMicro())
	b = binary.AppendVarint(b, e.Version)

	b = binary.AppendVarint(b, int64(len(e.Headers)))
	if len(e.Headers) > 0 {
		for _, name := range slices.Sorted(maps.Keys(e.Headers)) {
			b = appendTexts(b, name, e.Headers[name])
		}
	}
	b = binary.AppendVarint(b, int64(len(e.Others)))
	for _, r := range e.Others {
		b = binary.AppendVarint(appendTexts(b, r.Stream.Aggregate, r.Stream.ID), r.Version)
	}
	for _, l := range e.Lookups {
		b = appendTexts(b, l.Name, l.Key, string(l.Value))
		if l.Failure != nil {
			b = appendTexts(b, string(l.Failure.Code), l.Failure.Message)
		}
	}
	sum := sha256.Sum256(b)
	return slices.Clone(sum[:digestBytes])
}

func appendTexts(b []byte, texts ...string) []byte {
	for _, text := range texts {
		b = append(binary.AppendVarint(b, int64(len(text))), text...)
	}
	return b
}
