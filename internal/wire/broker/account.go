package broker

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/settle/settle/errors"
)

// MinStreamBytes is the lowest byte limit that a stream may be given.
const MinStreamBytes = 1 << 20

// accountTimeout is short because NATS never answers a user that may not ask.
const accountTimeout = 2 * time.Second

// JetStream's codes for what it refuses to create or to store.
const (
	codeAccountFull    jetstream.ErrorCode = 10002
	codeNoPeers        jetstream.ErrorCode = 10005
	codeServerFull     jetstream.ErrorCode = 10023
	codeMaxConsumers   jetstream.ErrorCode = 10026
	codeMaxStreams     jetstream.ErrorCode = 10027
	codeNoStorage      jetstream.ErrorCode = 10047
	codeInvalidConfig  jetstream.ErrorCode = 10052
	codeSubjectOverlap jetstream.ErrorCode = 10065
	codeNotClustered   jetstream.ErrorCode = 10074
	codeNeedsMaxBytes  jetstream.ErrorCode = 10113
	codeNoTier         jetstream.ErrorCode = 10120
	codeMaxBytesTooBig jetstream.ErrorCode = 10122
)

func codeOf(err error) jetstream.ErrorCode {
	if api, ok := errors.AsType[*jetstream.APIError](err); ok {
		return api.ErrorCode
	}
	return 0
}

// classifyCreation is [Classify] for the creation of a stream. A refusal that waiting cannot cure is permanent, and says what can.
func classifyCreation(config jetstream.StreamConfig, err error) error {
	op, advice := "create stream "+config.Name, ""
	switch code := codeOf(err); {
	case code == codeNeedsMaxBytes:
		advice = "set --stream-max-bytes to what each of the three streams may hold"
	case code == codeMaxBytesTooBig:
		advice = fmt.Sprintf("set --stream-max-bytes below %d, to what the account allows one stream", config.MaxBytes)
	case config.MaxBytes > 0 && (code == codeNoStorage || code == codeAccountFull):
		advice = fmt.Sprintf("NATS reserves %d bytes for each replica of each of the three streams: lower --stream-max-bytes, or raise the storage limit", config.MaxBytes)
	case code == codeMaxStreams:
		advice = "Settle needs three streams: raise the account's max_streams"
	case code == codeNoTier:
		advice = fmt.Sprintf("the account has no tier R%d: set --replicas to one that it has", max(config.Replicas, 1))
	case code == codeSubjectOverlap:
		advice = "choose another --namespace, or narrow the other stream"
	case code == codeInvalidConfig, code == codeNotClustered:
		return errors.Transport(errors.Permanent, op, err)
	default:
		return Classify(op, err)
	}
	return errors.Transport(errors.Permanent, op, fmt.Errorf("%w; %s", err, advice))
}

// AccountLimits returns the account's limits on a stream with so many replicas. One that is not above zero is no limit.
func AccountLimits(ctx context.Context, js jetstream.JetStream, replicas int) (jetstream.AccountLimits, error) {
	ctx, cancel := context.WithTimeout(ctx, accountTimeout)
	defer cancel()
	account, err := js.AccountInfo(ctx)
	if err != nil {
		return jetstream.AccountLimits{}, Classify("ask "+APIOf(js).Subject("INFO")+" for the account's limits", err)
	}
	if tier, ok := account.Tiers["R"+strconv.Itoa(replicas)]; ok {
		return tier.Limits, nil
	}
	return account.Limits, nil
}

// CheckConsumerRoom returns a permanent error if max_consumers, of the command stream or of the
// account, is too low for so many partitions. A retryable error means that the account did not say.
func CheckConsumerRoom(ctx context.Context, js jetstream.JetStream, commands jetstream.StreamConfig, partitions int) error {
	check := func(whose string, limit int) error {
		if limit <= 0 || limit > partitions {
			return nil
		}
		advice := fmt.Sprintf("raise it to %d", partitions+1)
		if limit > 1 {
			advice += fmt.Sprintf(", or use at most %d partitions", limit-1)
		}
		return unfit(commands.Name, "needs %d consumers, one for each of %d partitions and one for stray subjects, and %s max_consumers is %d: %s",
			partitions+1, partitions, whose, limit, advice)
	}
	if err := check("its", commands.MaxConsumers); err != nil {
		return err
	}
	limits, err := AccountLimits(ctx, js, cmp.Or(commands.Replicas, ClusterReplicas))
	return cmp.Or(err, check("the account's", limits.MaxConsumers))
}

// ExplainConsumerLimit names the setting, if err is JetStream's refusal of one more consumer.
func ExplainConsumerLimit(err error) error {
	if codeOf(err) != codeMaxConsumers {
		return err
	}
	return fmt.Errorf("%w; raise max_consumers of the stream or the account, or the server's default_max_consumers", err)
}
