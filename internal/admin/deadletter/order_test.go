package deadletter

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/must"
)

func TestARedriveDoesNotPassALetterThatHasFailedAgain(t *testing.T) {
	for name, rate := range map[string]float64{"in one transaction": 0, "one at a time": 19} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.killNotes(`{"text":"a"}`, `{"text":"exit"}`, `{"text":"b"}`, `{"text":"c"}`)
			request := everything()
			request.Rate = rate
			require.Equal(t, []Outcome{Applied, DeadLettered, DeadLettered, DeadLettered}, outcomes(r.dryRun(request)))
			r.redrive(request)
			r.settle()
			require.Equal(t, []string{"a"}, r.texts("diary", "d"))
			require.Equal(t, Open, r.show(4).Status)

			require.Equal(t, []Outcome{DeadLettered, Applied, Applied}, outcomes(r.dryRun(overtaking(request))))
			r.redrive(overtaking(request))
			r.settle()
			require.Equal(t, []string{"a", "b", "c"}, r.texts("diary", "d"))
		})
	}
}

func TestADiscardTakesNoWait(t *testing.T) {
	request := everything()
	request.Wait = 1
	_, err := newIdleRig(t).attempt(Discard, request)
	require.Equal(t, errors.CodeInvalid, errors.CodeOf(err))
}

func TestACountStopsAtWhatOneApprovalCovers(t *testing.T) {
	r := newIdleRig(t)
	const letters = maxHeldLetters + 2
	must.Get(r.env.Pool.Exec(r.ctx, r.schema.SQL(`
		INSERT INTO settle.dead_letters (subject, headers, body, command_id, stream, journal_id, n, command, code, class, stage, message, attempts, failed_at)
		SELECT '', '', '', i, 'diary/' || i, i, 1, 'note', 'other', 'retryable', 'execution', '', 1, now() FROM generate_series(1, $1::integer) i`), letters))
	report := r.counted(Redrive, everything())
	require.Equal(t, []any{int64(maxHeldLetters), true, int64(maxHeldLetters)}, []any{report.Planned, report.More, report.Filter.Through})
}
