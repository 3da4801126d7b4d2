package console

import (
	"regexp"
	"slices"
)

// maxDiffCells bounds the table that aligns two texts. Past it, all that lies
// between their common start and common end is marked.
const maxDiffCells = 1 << 18

var diffToken = regexp.MustCompile(`(?s)[\pL\pN_]+|.`)

// A diff is two texts, with the words and signs that differ marked.
type diff struct{ Before, After []span }

type span struct {
	Text    string
	Changed bool
}

func compare(before, after string) diff {
	a, b := diffToken.FindAllString(before, -1), diffToken.FindAllString(after, -1)
	keepA, keepB := make([]bool, len(a)), make([]bool, len(b))
	start, endA, endB := 0, len(a), len(b)
	for ; start < min(endA, endB) && a[start] == b[start]; start++ {
		keepA[start], keepB[start] = true, true
	}
	for ; start < min(endA, endB) && a[endA-1] == b[endB-1]; endA, endB = endA-1, endB-1 {
		keepA[endA-1], keepB[endB-1] = true, true
	}
	if (endA-start+1)*(endB-start+1) <= maxDiffCells {
		align(a[start:endA], b[start:endB], keepA[start:], keepB[start:])
	}
	return diff{spans(before, a, keepA), spans(after, b, keepB)}
}

// align keeps a longest common subsequence.
func align(a, b []string, keepA, keepB []bool) {
	width := len(b) + 1
	longest := make([]int32, (len(a)+1)*width)
	for i, tokenA := range slices.Backward(a) {
		for j, tokenB := range slices.Backward(b) {
			if at := i*width + j; tokenA == tokenB {
				longest[at] = longest[at+width+1] + 1
			} else {
				longest[at] = max(longest[at+width], longest[at+1])
			}
		}
	}
	for i, j := 0, 0; i < len(a) && j < len(b); {
		switch at := i*width + j; {
		case a[i] == b[j]:
			keepA[i], keepB[j] = true, true
			i, j = i+1, j+1
		case longest[at+width] >= longest[at+1]:
			i++
		default:
			j++
		}
	}
}

func spans(text string, tokens []string, keep []bool) []span {
	var (
		out    []span
		length int
	)
	for i, token := range tokens {
		if length += len(token); i+1 == len(tokens) || keep[i+1] != keep[i] {
			out = append(out, span{text[:length], !keep[i]})
			text, length = text[length:], 0
		}
	}
	return out
}
