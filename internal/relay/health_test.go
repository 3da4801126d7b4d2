package relay

import (
	"bytes"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/settle/settle/errors"
)

func TestAWorkerThatFailsOnAndOffDoesNotFloodTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		ts, l := newHealth(slog.New(slog.NewTextHandler(&log, nil))), &worker{name: "events"}
		for range 120 { // ten minutes on the bubble's clock
			if !ts.fail(l, errors.Unavailable("no permission")) {
				t.Fatal("a failure after a success was not news")
			}
			time.Sleep(5 * time.Second)
			ts.succeed(l)
		}
		warnings, resumptions := strings.Count(log.String(), "is waiting"), strings.Count(log.String(), "has resumed")
		if warnings < 10 || warnings > 15 || resumptions != warnings {
			t.Errorf("logged %d warnings and %d resumptions, want about one of each a minute", warnings, resumptions)
		}
	})
}
