package relay

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/internal/test/testenv"
)

func (r *rig) addLetters(count int, body []byte) {
	r.t.Helper()
	r.exec(`
		INSERT INTO settle.dead_letters (subject, headers, body, command_id, stream, journal_id, n, command,
		                                 code, class, stage, message, attempts, failed_at)
		SELECT $3::bytea, $4::bytea, $2::bytea, 'c' || i, 'account/a', 'c' || i, 1, 'open', 'malformed', 'permanent', 'syntax', 'first', 1, now()
		FROM generate_series(1, $1::integer) i`,
		count, body, []byte("x.cmd.a\xff\x00"), []byte("Authorization: ***\r\nsettle-correlation-id: order 7\r\n"))
}

// wantLetters waits until the stream holds these, as "code.id error", in order.
func (r *rig) wantLetters(want ...string) {
	r.t.Helper()
	r.eventually(fmt.Sprintf("the dead letters %q", want), func() bool {
		var got []string
		for _, m := range r.contents(r.Namespace.DeadLetterStream()) {
			got = append(got, strings.TrimPrefix(m.Subject, string(r.Namespace)+".dlq.")+" "+m.Header.Get("Settle-Error"))
		}
		return slices.Equal(got, want)
	})
}

func TestDeadLetterHasTheContractsHeadersAndExactBody(t *testing.T) {
	r := newRig(t)
	body, huge := []byte("{\x00\xff"), bytes.Repeat([]byte("0123456789abcdef"), 1<<16)
	r.addLetters(1, body)
	r.addLetters(1, huge)
	r.addLetters(1, []byte{})
	r.exec(`UPDATE settle.dead_letters SET message = repeat('é', 1000000), code = 'made up.*' WHERE id = 2`)
	r.start()
	got := r.await(r.Namespace.DeadLetterStream(), 3)
	for name, want := range map[string]string{
		"Settle-Dead-Letter-Id": "1", "Settle-Command-Id": "c1", "Settle-Subject": `x.cmd.a\xff\x00`, "Settle-Error-Code": "malformed",
		"Settle-Error-Class": "permanent", "Settle-Error-Stage": "syntax", "Settle-Error": "first", "Settle-Attempts": "1",
		"Settle-Correlation-Id": "order 7", "Settle-Truncated": "", "Authorization": "",
	} {
		if value := got[0].Header.Get(name); value != want {
			t.Errorf("%s is %q, want %q", name, value, want)
		}
	}
	if !bytes.Equal(got[0].Data, body) || len(got[2].Data) != 0 {
		t.Errorf("bodies %q and %q", got[0].Data, got[2].Data)
	}
	if m := got[1]; m.Header.Get("Settle-Truncated") != "true" || !bytes.HasPrefix(huge, m.Data) || len(m.Data) < len(huge)-4096 ||
		!strings.HasSuffix(m.Subject, ".dlq.other.2") {
		t.Errorf("%s has %d bytes, and Settle-Truncated %q", m.Subject, len(m.Data), m.Header.Get("Settle-Truncated"))
	}
}

func TestDeadLetterStreamFollowsTheLetters(t *testing.T) {
	r := newRig(t)
	relay := r.start()
	r.addLetters(4, []byte("x"))
	r.wantLetters("malformed.1 first", "malformed.2 first", "malformed.3 first", "malformed.4 first")
	r.exec(`UPDATE settle.dead_letters SET status = 'redriving', redrive = gen_random_uuid()`)
	r.exec(`UPDATE settle.dead_letters SET status = 'open', redrive = NULL, code = 'rejected', message = 'second' WHERE id = 1`)
	r.exec(`UPDATE settle.dead_letters SET status = 'open', redrive = NULL, message = 'second' WHERE id = 2`)
	r.exec(`UPDATE settle.dead_letters SET status = 'resolved', redrive = NULL WHERE id = 3`)
	r.wantLetters("malformed.4 first", "rejected.1 second", "malformed.2 second")
	r.exec(`UPDATE settle.dead_letters SET status = 'discarded' WHERE id = 1`)
	r.exec(`DELETE FROM settle.dead_letters WHERE id = 4`)
	r.wantLetters("malformed.2 second")
	r.awaitDrained()
	if repairs := value(t, relay.metrics.repairs.WithLabelValues(kindDeadLetter)); repairs != 0 {
		t.Errorf("the queued changes needed %v repairs", repairs)
	}

	relay.stop()
	last := r.handle(r.Namespace.DeadLetterStream()).CachedInfo().State.LastSeq
	r.addLetters(1, []byte("x"))
	r.start()
	r.wantLetters("malformed.2 second", "malformed.5 first")
	if now := r.handle(r.Namespace.DeadLetterStream()).CachedInfo().State.LastSeq; now != last+1 {
		t.Errorf("the successor published %d letters, want only the new one", now-last)
	}
}

func TestDeadLetterStreamIsRepaired(t *testing.T) {
	r := newRig(t)
	name := r.Namespace.DeadLetterStream()
	r.start()
	r.addLetters(2, []byte("x"))
	r.wantLetters("malformed.1 first", "malformed.2 first")
	r.awaitDrained()

	r.recreate(name)
	r.wantLetters("malformed.1 first", "malformed.2 first")
	r.must(r.handle(name).Purge(t.Context(), jetstream.WithPurgeSubject(r.Namespace.DeadLetterSubject("*", 1))))
	r.wantLetters("malformed.2 first", "malformed.1 first")
	for _, subject := range []string{r.Namespace.DeadLetterSubject("malformed", 2), string(r.Namespace) + ".dlq.stray"} {
		_, err := r.JS.Publish(t.Context(), subject, nil)
		r.must(err)
	}
	r.wantLetters("malformed.1 first", "malformed.2 first")
}

func TestThawedRelayCannotBringBackAResolvedLetter(t *testing.T) {
	r := newRig(t)
	frozen, thaw := r.freezeAt(".dlq.")
	r.addLetters(1, []byte("x"))
	testenv.Receive(t, "the freeze", frozen)
	r.exec(`UPDATE settle.dead_letters SET status = 'discarded'`)
	r.start()
	r.awaitDrained()
	thaw()
	r.eventually("the stale copy to come and go", func() bool {
		state := r.handle(r.Namespace.DeadLetterStream()).CachedInfo().State
		return state.LastSeq == 1 && state.Msgs == 0
	})
}

func TestBulkResolution(t *testing.T) {
	r := newRig(t)
	const letters = 2*auditPage + 1
	r.addLetters(letters, []byte("x"))
	first := r.start()
	r.awaitDrained()
	first.stop()
	r.exec(`UPDATE settle.dead_letters SET status = 'discarded' WHERE id % 2 = 0`)
	r.start()
	r.awaitDrained()
	r.exec(`UPDATE settle.dead_letters SET status = 'discarded' WHERE id <> 7`)
	r.awaitDrained()
	r.wantLetters("malformed.7 first")
}
