package repair

import (
	"slices"
	"strings"
	"unicode"

	"github.com/hbollon/go-edlib"
)

// Limits on what counts as a misspelling.
const (
	maxWordBytes = 256
	codeLength   = 3 // up to this length, a word with one other letter is another word: USD and USN
	longWord     = 6 // from this length, two typos are allowed
)

// respellings returns the known words that differ from word only in letter
// case, surrounding space and the separators between letters.
func respellings(word string, known []string) []string { return matching(word, known, slices.Equal) }

// matching returns the known words that match word, once both are normalized.
func matching(word string, known []string, match func(a, b []rune) bool) []string {
	if len(word) > maxWordBytes {
		return nil
	}
	bare := normalize(word)
	return slices.DeleteFunc(slices.Clone(known), func(k string) bool { return !match(bare, normalize(k)) })
}

// normalize lowers a word's case and drops the separators between its letters. It keeps
// one beside a digit or at an end, where it may be a sign or a range: "A-" is not "A", nor "1-2" "12".
func normalize(word string) []rune {
	runes := []rune(strings.ToLower(strings.TrimSpace(word)))
	var kept []rune
	for i, r := range runes {
		inside := i > 0 && i < len(runes)-1 && unicode.IsLetter(runes[i-1]) && unicode.IsLetter(runes[i+1])
		if !inside || !strings.ContainsRune("_- ", r) {
			kept = append(kept, r)
		}
	}
	return kept
}

// misspellings returns every known word that word could be a typo of. More
// than one is a reason to choose none, even if one is a little nearer.
func misspellings(word string, known []string) []string { return matching(word, known, isTypo) }

func isTypo(a, b []rune) bool {
	shorter := min(len(a), len(b))
	if shorter == 0 || max(len(a), len(b))-shorter > 2 || digitsOf(a) != digitsOf(b) {
		return false
	}
	// The distance counts insertions, deletions, substitutions and swaps of neighbours.
	switch distance := edlib.OSADamerauLevenshteinDistance(string(a), string(b)); {
	case shorter <= codeLength:
		return distance <= 1 && slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
	case distance == 2:
		// Another start is often the opposite: unfreeze, inactive, decrease.
		return shorter >= longWord && slices.Equal(a[:2], b[:2])
	default:
		return distance <= 1
	}
}

func digitsOf(word []rune) string {
	return string(slices.DeleteFunc(slices.Clone(word), func(r rune) bool { return !unicode.IsDigit(r) }))
}
