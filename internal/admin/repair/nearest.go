package repair

import (
	"slices"
	"strings"
	"unicode"
)

// Limits on what counts as a misspelling.
const (
	maxWordBytes = 256
	codeLength   = 3 // up to here, a word with one other letter is another word: USD and USN
	longWord     = 6 // from here, two slips are allowed
)

// respellings returns the known words that differ from word only in letter
// case, surrounding space and the separators between letters.
func respellings(word string, known []string) []string {
	if len(word) > maxWordBytes {
		return nil
	}
	bare := skeleton(word)
	return slices.DeleteFunc(slices.Clone(known), func(k string) bool { return !slices.Equal(skeleton(k), bare) })
}

// skeleton keeps a separator beside a digit or at an end, where it may be a
// sign or a range: "A-" is not "A", nor "1-2" "12".
func skeleton(word string) []rune {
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

// misspellings returns every known word that word could be a slip for. More
// than one is a reason to choose none, even if one is a little nearer.
func misspellings(word string, known []string) []string {
	if len(word) > maxWordBytes {
		return nil
	}
	bare := skeleton(word)
	return slices.DeleteFunc(slices.Clone(known), func(k string) bool { return !isSlip(bare, skeleton(k)) })
}

func isSlip(a, b []rune) bool {
	shorter := min(len(a), len(b))
	if shorter == 0 || max(len(a), len(b))-shorter > 2 || digitsOf(a) != digitsOf(b) {
		return false
	}
	switch distance := editDistance(a, b); {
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

// editDistance counts insertions, deletions, substitutions and swaps of neighbours.
func editDistance(a, b []rune) int {
	older, previous, row := make([]int, len(b)+1), make([]int, len(b)+1), make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range a {
		older, previous, row = previous, row, older
		row[0] = i + 1
		for j := range b {
			replace := previous[j]
			if a[i] != b[j] {
				replace++
			}
			row[j+1] = min(replace, previous[j+1]+1, row[j]+1)
			if i > 0 && j > 0 && a[i] == b[j-1] && a[i-1] == b[j] {
				row[j+1] = min(row[j+1], older[j-1]+1)
			}
		}
	}
	return row[len(b)]
}
