package repair

import "github.com/settle/settle/errors"

// A Strategy names a kind of change. The names are stable: they appear in JSON
// output and as metric labels.
type Strategy string

// Strategies of the syntax stage.
const (
	UTF16           Strategy = "utf16"
	MarkdownFence   Strategy = "markdown_fence"
	DoubleEncoded   Strategy = "double_encoded"
	SurroundingText Strategy = "surrounding_text"
	Comment         Strategy = "comment"
	TrailingComma   Strategy = "trailing_comma"
	MissingComma    Strategy = "missing_comma"
	SingleQuotes    Strategy = "single_quotes"
	CurlyQuotes     Strategy = "curly_quotes"
	UnquotedKey     Strategy = "unquoted_key"
	UnquotedValue   Strategy = "unquoted_value"
	RawNewline      Strategy = "raw_newline"
	BadEscape       Strategy = "bad_escape"
	Truncation      Strategy = "truncation"
)

// Strategies of the schema stage.
const (
	QuotedNumber  Strategy = "quoted_number"
	QuotedBoolean Strategy = "quoted_boolean"
	QuotedJSON    Strategy = "quoted_json"
	StringValue   Strategy = "string_value"
	DefaultValue  Strategy = "default_value"
	FieldName     Strategy = "field_name"
	UnknownField  Strategy = "unknown_field"
	RepeatedKey   Strategy = "repeated_key"
	EnumValue     Strategy = "enum_value"
	Nesting       Strategy = "nesting"
)

// Strategies of the semantic stage.
const (
	AggregateName   Strategy = "aggregate_name"
	CommandName     Strategy = "command_name"
	IDTwin          Strategy = "id_twin"
	ApplicationRule Strategy = "application_rule"
	Assist          Strategy = "assist"
)

// Stage returns the stage that a strategy belongs to.
func (s Strategy) Stage() errors.Stage {
	switch s {
	case QuotedNumber, QuotedBoolean, QuotedJSON, StringValue, DefaultValue, FieldName, UnknownField, RepeatedKey, EnumValue, Nesting:
		return errors.StageSchema
	case AggregateName, CommandName, IDTwin, ApplicationRule, Assist:
		return errors.StageSemantic
	default:
		return errors.StageSyntax
	}
}
