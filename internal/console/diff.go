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
	Omitted int // bytes that are left out here, in place of any Text
}

const (
	// maxUnchanged is the longest unchanged run that a diff shows whole. Of a longer one it shows diffContext at each end.
	maxUnchanged = 2000
	diffContext  = 200
)

// showChange compares whole texts, however long, and leaves out what is far from any change.
func showChange(before, after string) diff {
	d := compare(showLines(before), showLines(after))
	return diff{shorten(d.Before), shorten(d.After)}
}

func shorten(runs []textRun) (short []textRun) {
	for _, run := range runs {
		limit, kept := maxUnchanged, diffContext
		if run.Changed {
			limit, kept = maxBlock, maxBlock/4
		}
		if len(run.Text) <= limit {
			short = append(short, run)
			continue
		}
		head, tail := strings.ToValidUTF8(run.Text[:kept], ""), strings.ToValidUTF8(run.Text[len(run.Text)-kept:], "")
		short = append(short,
			textRun{Text: head, Changed: run.Changed}, textRun{Omitted: len(run.Text) - len(head) - len(tail)}, textRun{Text: tail, Changed: run.Changed})
	}
	return short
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
