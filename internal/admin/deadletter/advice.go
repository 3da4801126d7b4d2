package deadletter

import "github.com/settle/settle/errors"

// Advice is what to do about a letter.
type Advice struct {
	Text string `json:"text"`
	Verb Verb   `json:"verb,omitempty"` // the likeliest; empty if there is nothing to do
}

var adviceByCode = map[errors.Code]Advice{
	errors.CodeMalformed:       {"The body is not one JSON object. Repair it, or redrive it with an edited body, and tell its producer.", Repair},
	errors.CodeInvalid:         {"A field or header is wrong. Repair it, or redrive it with an edited body. A redrive leaves out a header that could not be used.", Repair},
	errors.CodeUnknownCommand:  {"The build that ran it has no such command. Repair a misspelt name, or deploy a build that has it and redrive.", Repair},
	errors.CodeTooLarge:        {"It is over a limit. Raise the limit and redrive it, or redrive it with a smaller body.", Redrive},
	errors.CodeInvalidIdentity: {"Its subject or its id cannot be used. A redrive gives it a new command id, and can send it to another aggregate.", Redrive},
	errors.CodeNotFound:        {"An aggregate that it needs did not exist. Create that and redrive, or repair a misspelt id.", Repair},
	errors.CodeIDConflict: {"Its id was first used for another command, whose verdict stands. If this one corrects that one, deal with " +
		"only one of them. A redrive runs it as a further command, under a new id.", Discard},
	errors.CodeVersionMismatch: {"The aggregate was not at the version that the sender expected, and a redrive expects the same one. " +
		"Unless the aggregate has yet to reach it, discard this and have the sender decide again.", Discard},
	errors.CodeRejected:          {"A business rule refused it, and its sender may have acted on that. Redrive it only if it should take effect after all.", Discard},
	errors.CodeUnauthorized:      {"Its sender was not allowed to do this. Discard it, or grant the right and redrive.", Discard},
	errors.CodeLockPoisoned:      {"Its aggregate is held up by an earlier failure. Deal with that one, then redrive the aggregate's dead letters together.", Redrive},
	errors.CodeUnreadableHistory: {"The build that ran it cannot read the aggregate's events. Deploy one that can, then redrive.", Redrive},
	errors.CodeModel:             {"A read model could not be written. Fix its table or its code, then redrive.", Redrive},
	errors.CodePanic:             {"Its handler panicked. Deploy a fix, then redrive.", Redrive},
	errors.CodeCrashed:           {"Its handler killed the process, and will again. Deploy a fix before you redrive.", Redrive},
}

// advise takes whether the letter's own aggregate is known to exist by now.
func (s *Service) advise(l *Letter, exists bool) Advice {
	switch advice, known := adviceByCode[l.Code]; {
	case l.Status == Redriving:
		return Advice{Text: "It has been redriven, and awaits its verdict. If that does not come, check that a relay and a consumer are running."}
	case !l.unresolved():
		return Advice{Text: "Nothing: it has been " + string(l.Status) + "."}
	case s.config.Registry.IsEventHandler(l.Aggregate):
		return Advice{"An event handler failed on an event. Fix the cause, then redrive it to handle that event again.", Redrive}
	case s.config.Registry.Source(l.Aggregate) != nil && advice.Verb == Repair:
		return Advice{"A source refused this message. Fix its function and redrive, redrive with an edited body, or discard it.", Redrive}
	case l.Code == errors.CodeNotFound && exists:
		return Advice{"An aggregate that it needs did not exist. Its own does now, so a redrive may pass.", Redrive}
	case known:
		return advice
	case l.Class == errors.Retryable:
		return Advice{"It ran out of attempts on a failure that may have passed. Redrive it once the cause is gone.", Redrive}
	default:
		return Advice{"It will fail the same way until the cause is fixed. Then redrive it.", Redrive}
	}
}
