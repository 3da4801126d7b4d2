package console

import (
	"regexp"
	"strings"

	"github.com/aymanbagabas/go-udiff/lcs"
)

// diffToken matches a word or any other single character.
var diffToken = regexp.MustCompile(`(?s)[\pL\pN_]+|.`)

// A diff is two texts, with the words and signs that differ marked.
type diff struct{ Before, After []textRun }

type textRun struct {
	Text    string
	Changed bool
}

func compare(before, after string) diff {
	var (
		d            diff
		a, b         = diffToken.FindAllString(before, -1), diffToken.FindAllString(after, -1)
		doneA, doneB int
	)
	for _, change := range lcs.DiffLines(a, b) {
		d.Before = appendRuns(d.Before, a[doneA:change.Start], a[change.Start:change.End])
		d.After = appendRuns(d.After, b[doneB:change.ReplStart], b[change.ReplStart:change.ReplEnd])
		doneA, doneB = change.End, change.ReplEnd
	}
	return diff{appendRuns(d.Before, a[doneA:], nil), appendRuns(d.After, b[doneB:], nil)}
}

func appendRuns(runs []textRun, same, changed []string) []textRun {
	if len(same) > 0 {
		runs = append(runs, textRun{Text: strings.Join(same, "")})
	}
	if len(changed) > 0 {
		runs = append(runs, textRun{Text: strings.Join(changed, ""), Changed: true})
	}
	return runs
}
