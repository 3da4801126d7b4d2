package wire

// Headers of commands. Settle reads them in any letter case.
const (
	HeaderCommandID       = "Settle-Command-Id"
	HeaderExpectedVersion = "Settle-Expected-Version"
	HeaderReplyTo         = "Settle-Reply-To"
	HeaderCorrelationID   = "Settle-Correlation-Id"
	HeaderCausationID     = "Settle-Causation-Id"
	HeaderTraceparent     = "traceparent"

	// HeaderRedrive carries the token of a redrive. It means nothing unless
	// PostgreSQL knows the token.
	HeaderRedrive = "Settle-Redrive"
)

// Headers of events, beside those carried on from the command.
const (
	HeaderAggregateVersion = "Settle-Aggregate-Version"
	HeaderEventVersion     = "Settle-Event-Version"
)

// Headers of dead letters.
const (
	HeaderDeadLetterID = "Settle-Dead-Letter-Id"
	HeaderSubject      = "Settle-Subject"
	HeaderErrorCode    = "Settle-Error-Code"
	HeaderErrorClass   = "Settle-Error-Class"
	HeaderErrorStage   = "Settle-Error-Stage"
	HeaderError        = "Settle-Error"
	HeaderAttempts     = "Settle-Attempts"
	HeaderTruncated    = "Settle-Truncated"
)

// Headers that NATS, Watermill and CloudEvents define.
const (
	HeaderMsgID         = "Nats-Msg-Id"
	HeaderWatermillUUID = "_watermill_message_uuid"
	HeaderCEID          = "ce-id"
	HeaderCESource      = "ce-source"
)

// HeaderRoom is the part of the server's max_payload that Settle keeps free for
// the headers of an event.
const HeaderRoom = 8 << 10

// DefaultMaxBody is the default limit on a command's body and an event's data.
const DefaultMaxBody = 512 << 10

// DefaultInboxPrefix is where verdicts may be sent by default.
const DefaultInboxPrefix = "_INBOX."
