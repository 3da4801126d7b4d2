//go:build unix

package faults

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go"

	"github.com/settle/settle/internal/test/faults/check"
	"github.com/settle/settle/internal/test/testenv"
	"github.com/settle/settle/internal/wire"
)

const (
	strayEventSubject = "settle.evt.account.opened." + check.Stray
	straysPerFault    = 4
)

// publishStrays publishes what a mistaken client might, while work passes: to the
// event stream, and to the subjects of a reaction and of an async model.
func publishStrays(ctx context.Context, r *rig, f *fault) error {
	f.atWork = f.victim.aim(natsServer, testenv.Pass, f.struck)
	for range straysPerFault {
		n := int(r.strays.Add(1))
		for i, subject := range []string{
			strayEventSubject,
			namespace.CommandSubject("reporter-on-job", "stepped", fmt.Sprint("j", n%jobs)),
			namespace.CommandSubject("holders-on-user", "claimed", fmt.Sprint("u", n%users)),
		} {
			header := nats.Header{wire.HeaderCommandID: {fmt.Sprintf("%s-%d-%d", check.Stray, n, i)}}
			err := await(ctx, "JetStream to store a stray", func(ctx context.Context) error {
				_, err := r.js.PublishMsg(ctx, &nats.Msg{Subject: subject, Header: header, Data: []byte(check.StrayBody)})
				return err
			})
			if err != nil {
				return err
			}
		}
		if err := sleep(ctx, f.hold/straysPerFault); err != nil {
			return err
		}
	}
	return nil
}
