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

	// HeaderObligation marks a command that a commit owes. The command runs
	// only while PostgreSQL knows its value.
	HeaderObligation = "Settle-Obligation"
)

// Headers of events, beside those carried on from the command.
const (
	HeaderAggregateVersion = "Settle-Aggregate-Version"
	HeaderEventVersion     = "Settle-Event-Version"
	HeaderImported         = "Settle-Imported"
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

// Headers that NATS, Watermill and HTTP define.
const (
	HeaderMsgID         = "Nats-Msg-Id"
	HeaderWatermillUUID = "_watermill_message_uuid"
	HeaderContentType   = "Content-Type"
)

// Headers of CloudEvents in binary mode.
const (
	HeaderCESpecVersion = "ce-specversion"
	HeaderCEID          = "ce-id"
	HeaderCESource      = "ce-source"
	HeaderCEType        = "ce-type"
	HeaderCESubject     = "ce-subject"

	// These extensions stand in for Settle's headers of the same meaning.
	HeaderCEExpectedVersion = "ce-expectedversion"
	HeaderCECorrelationID   = "ce-correlationid"
	HeaderCECausationID     = "ce-causationid"
	HeaderCETraceparent     = "ce-traceparent"
)

// HeaderRoom is the part of the server's max_payload that Settle keeps free for
// the headers of an event.
const HeaderRoom = 8 << 10

// DefaultMaxBody is the default limit on a command's body and an event's data.
const DefaultMaxBody = 512 << 10

// DefaultInboxPrefix is where verdicts may be sent by default.
const DefaultInboxPrefix = "_INBOX."
