package repair_test

import (
	"encoding/binary"
	"strings"
	"testing"
	"unicode/utf16"
)

const (
	deposit  = "account.deposit.alice"
	transfer = "account.transfer.alice"
	open     = "account.open.dave"
	place    = "shop.place.1"
	tune     = "shop.tune.1"
	payment  = "shop.pay.1"
)

func inUTF16(order binary.AppendByteOrder, text string) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		out = order.AppendUint16(out, unit)
	}
	return string(out)
}

func TestSyntax(t *testing.T) {
	t.Parallel()
	const ten = `{"amount":10}`
	runMends(t, []mend{
		{deposit, `{"amount":10,}`, "trailing_comma", ten},
		{place, `{"total":1,"tags":["a,]",],}`, "trailing_comma", `{"total":1,"tags":["a,]"]}`},
		{deposit, `{'amount':10}`, "single_quotes", ten},
		{open, `{'owner':'say "hi"'}`, "single_quotes", `{"owner":"say \"hi\""}`},
		{open, `{'owner':'O\'Brien'}`, "single_quotes single_quotes?", `{"owner":"O'Brien"}`},
		{open, `{'owner':'C:\new'}`, "single_quotes single_quotes?", `{"owner":"C:\new"}`},
		{deposit, `{“amount”:10}`, "curly_quotes", ten},
		{open, `{“owner”:"“O’Brien”"}`, "curly_quotes", `{"owner":"“O’Brien”"}`},
		{open, `{“owner”:“O’Brien”}`, "curly_quotes curly_quotes?", `{"owner":"O’Brien"}`},
		{deposit, `{amount:10}`, "unquoted_key", ten},
		{deposit, "/* a */{\"amount\":10/* b */}// c", "comment", ten},
		{deposit, "{\"amount\":10, # a\n\"reference\":\"http://x/*y*/\"}", "comment", "{\"amount\":10, \n\"reference\":\"http://x/*y*/\"}"},
		{deposit, "{\"amount\":10//2\n}", "comment?", "{\"amount\":10\n}"},
		{open, "{'owner':'a' #1'\n}", "single_quotes comment?", "{\"owner\":\"a\" \n}"},
		{open, "{\"owner\":\"a\r\n\tb\"}", "raw_newline", `{"owner":"a\r\n\tb"}`},
		{open, "{\"owner\":\"C:\\new\nb\"}", "raw_newline?", `{"owner":"C:\new\nb"}`},
		{open, "{\"owner\":\"a\x00\"}", "raw_newline?", `{"owner":"a\u0000"}`},
		{open, `{"owner":"C:\dir"}`, "bad_escape?", `{"owner":"C:\\dir"}`},
		{deposit, "```json\n" + ten + "\n```\n", "markdown_fence", ten},
		{open, "```\n{\"owner\":\"```\"}\n```", "markdown_fence", "{\"owner\":\"```\"}"},
		{deposit, "```json\n" + ten, "surrounding_text?", ten},
		{deposit, "Do not send: " + ten, "surrounding_text?", ten},
		{deposit, ten + "0", "surrounding_text?", ten},
		{deposit, `"{\"amount\":10}"`, "double_encoded", ten},
		{deposit, `"\"{\\\"amount\\\":10}\""`, "double_encoded double_encoded", ten},
		{deposit, `{\"amount\":10}`, "double_encoded", ten},
		{deposit, `'{"amount":10}'`, "double_encoded", ten},
		{open, `'{"owner":"a\\b"}'`, "double_encoded?", `{"owner":"a\\b"}`},
		{deposit, inUTF16(binary.LittleEndian, "\uFEFF"+ten), "utf16", ten},
		{open, inUTF16(binary.BigEndian, `{"owner":"é😀"}`), "utf16", `{"owner":"é😀"}`},
		{deposit, inUTF16(binary.LittleEndian, ten) + "\n", "utf16?", ten},
		{deposit, `{"amount":10`, "truncation?", ten},
		{deposit, `{"amount":10,`, "truncation?", ten},
		{deposit, `{"amount":10,"refer`, "truncation?", ten},
		{deposit, `{"amount":10,"reference":`, "truncation?", ten},
		{open, `{"owner":"al"`, "truncation?", `{"owner":"al"}`},
		{open, "{\"owner\":\"al\xc3", "truncation?", `{"owner":"al"}`},
		{open, `{"owner":"al\ud83d\ud`, "truncation?", `{"owner":"al"}`},
		{place, `{"total":1,"tags":["a`, "truncation?", `{"total":1,"tags":["a"]}`},
		{tune, `{`, "truncation?", `{}`},
		{deposit, `"{\"amount\":10`, "truncation? double_encoded truncation?", ten},
		{deposit, `{"amount":10 "reference":"r"}`, "missing_comma?", `{"amount":10, "reference":"r"}`},
		{place, `{"total":1,"gift":True}`, "unquoted_value", `{"total":1,"gift":true}`},
		{open, `{"owner":Al Smith}`, "unquoted_value?", `{"owner":"Al Smith"}`},
		{deposit, `{"amount":1,000}`, "unquoted_value? quoted_number?", `{"amount":1000}`},
		{deposit, `{"amount":010}`, "unquoted_value? quoted_number?", ten},
		{deposit, "```\n{amount:'10',/**/}\n```", "markdown_fence unquoted_key single_quotes trailing_comma comment quoted_number", ten},
	})
	runRefusals(t, []refusal{
		{deposit, ten + ten, "another command"},
		{deposit, ten + `,"reference":"r"}`, "more fields"},
		{deposit, `[` + ten + `,` + ten + `]`, "a list of 2"},
		{deposit, `{"amount":1/**/0}`, "malformed"},
		{deposit, `{"amount":10,50}`, "no clear reading"},
		{deposit, `{"amount":10,,}`, "malformed"},
		{place, `{"total":1,"tags":[1,000]}`, "end of the number"},
		{open, `{'owner':'O'Brien'}`, "malformed"},
		{open, "{\"owner\":\"\xe9t\",}", "invalid text"},
		{open, `"{\"owner\":\"\ud800\"}"`, "malformed"},
		{open, inUTF16(binary.BigEndian, `{"owner":"`) + "\xd8\x00" + inUTF16(binary.BigEndian, `"}`), "malformed"},
		{tune, "``````", "malformed"},
		{tune, `""`, "malformed"},
		{tune, "// {}", "malformed"},
		{tune, "\xff\xfe", "malformed"},
		{tune, "null", "malformed"},
		{tune, `{"extra":` + strings.Repeat("[", 100_000), "too_large"},
	})
}

func TestSchema(t *testing.T) {
	t.Parallel()
	runMends(t, []mend{
		{deposit, "{\n  \"amount\" : \"100\"\n}", "quoted_number", "{\n  \"amount\" : 100\n}"},
		{place, `{"total":"-9223372036854775807","order_note":"\u0000<é\u00e9"}`, "quoted_number", `{"total":-9223372036854775807,"order_note":"\u0000<é\u00e9"}`},
		{place, `{"total":1,"rate":"1.25"}`, "quoted_number", `{"total":1,"rate":1.25}`},
		{place, `{"total":1,"rate":"1.250"}`, "quoted_number?", `{"total":1,"rate":1.250}`},
		{deposit, `{"amount":"1,000"}`, "quoted_number?", `{"amount":1000}`},
		{deposit, `{"amount":"010"}`, "quoted_number?", `{"amount":10}`},
		{deposit, `{"amount":"1.0"}`, "quoted_number?", `{"amount":1}`},
		{deposit, `{"amount":"100.00"}`, "quoted_number?", `{"amount":100}`},
		{deposit, `{"amount":"1e3"}`, "quoted_number?", `{"amount":1e3}`},
		{deposit, `{"amount":" 100"}`, "quoted_number?", `{"amount":100}`},
		{deposit, `{"amount":"100\n"}`, "quoted_number?", `{"amount":100}`},
		{place, `{"total":1,"gift":"TRUE"}`, "quoted_boolean", `{"total":1,"gift":true}`},
		{place, `{"total":1,"gift":0}`, "quoted_boolean?", `{"total":1,"gift":false}`},
		{place, `{"total":1,"serial":9007199254740993}`, "string_value", `{"total":1,"serial":"9007199254740993"}`},
		{deposit, `{"amount":1,"reference":7}`, "string_value?", `{"amount":1,"reference":"7"}`},
		{place, `{"total":1,"tags":"[\"a\"]"}`, "quoted_json", `{"total":1,"tags":["a"]}`},
		{open, `{"owner":"a","currency":""}`, "default_value?", `{"owner":"a","currency":"USD"}`},
		{place, `{"total":1,"rate":""}`, "default_value?", `{"total":1,"rate":null}`},
		{place, `{"total":1,"orderNote":"n"}`, "field_name", `{"total":1,"order_note":"n"}`},
		{deposit, `{"amuont":1}`, "field_name?", `{"amount":1}`},
		{deposit, `{"amount":1,"referenc":"r"}`, "field_name?", `{"amount":1,"reference":"r"}`},
		{open, `{"owner":"a","ccy":"EUR"}`, "field_name?", `{"owner":"a","currency":"EUR"}`},
		{deposit, `{"currency":"EUR", "amount":1}`, "unknown_field?", `{"amount":1}`},
		{deposit, `{"x":0,"amuont":"1"}`, "field_name? quoted_number unknown_field?", `{"amount":1}`},
		{deposit, `{"amount":1,"Amount":1}`, "repeated_key", `{"amount":1}`},
		{tune, `{"extra":{"a":{"b":1,"b":1,"B":2}}}`, "repeated_key", `{"extra":{"a":{"b":1,"B":2}}}`},
		{open, `{"owner":"a","currency":" eur"}`, "enum_value", `{"owner":"a","currency":"EUR"}`},
		{place, `{"total":1,"speed":"NEXT-DAY"}`, "enum_value", `{"total":1,"speed":"next_day"}`},
		{open, `{"owner":"a","currency":"GBp"}`, "enum_value?", `{"owner":"a","currency":"GBP"}`},
		{place, `{"total":1,"speed":"mb"}`, "enum_value?", `{"total":1,"speed":"MB"}`},
		{open, `{"owner":"a","currency":"UDS"}`, "enum_value?", `{"owner":"a","currency":"USD"}`},
		{place, `{"total":1,"speed":"standrd"}`, "enum_value?", `{"total":1,"speed":"standard"}`},
		{deposit, `{"data":{"amount":1}}`, "nesting", `{"amount":1}`},
		{deposit, `{"Deposit":{"amount":1}}`, "nesting", `{"amount":1}`},
		{deposit, `[{"amount":[1]}]`, "nesting nesting", `{"amount":1}`},
		{deposit, `{"refund":{"amount":1}}`, "nesting?", `{"amount":1}`},
		{tune, `{"data":{"limit":1}}`, "nesting?", `{"limit":1}`},
		{deposit, `{"amount":{"dollars":1}}`, "nesting?", `{"amount":1}`},
		{place, `{"total":1,"items":{"sku":"s","count":1}}`, "nesting", `{"total":1,"items":[{"sku":"s","count":1}]}`},
		{place, `{"total":1,"tags":"a,b"}`, "nesting?", `{"total":1,"tags":["a,b"]}`},
		{place, `{"city":"c","total":1,"zip":"z"}`, "nesting?", `{"total":1,"ship":{"city":"c","zip":"z"}}`},
		{place, `{"ship":{"city":"c","total":1}}`, "nesting?", `{"ship":{"city":"c"},"total":1}`},
	})
	runRefusals(t, []refusal{
		{deposit, `{}`, "is required"},
		{deposit, `{"amount":10.5}`, "must be an integer"},
		{deposit, `{"amount":"10.50"}`, "neither rounds"},
		{deposit, `{"amount":"1.000"}`, "thousands or a fraction"},
		{deposit, `{"amount":"1,00"}`, "no clear reading"},
		{deposit, `{"amount":"$10"}`, "no clear reading"},
		{deposit, `{"amount":"9223372036854775808"}`, "must be from"},
		{deposit, `{"amount":-5}`, "at least 1"},
		{deposit, `{"amount":1,"amount":2}`, "different values"},
		{deposit, `{"amount":1,"amount":2,"amount":1}`, "different values"},
		{deposit, `{"amount":1,"amuont":2}`, "there too"},
		{deposit, `{"amount":1,"data":{"amount":2}}`, "different values"},
		{deposit, `{"fee":1}`, "required field is missing"},
		{deposit, `{"withdraw":{"amount":1}}`, "another command"},
		{place, `{"total":1,"order_note":"a","orderNote":"b"}`, "different values"},
		{tune, `{"late":"x"}`, `could be "date" or "rate"`},
		{open, `{"owner":"a","currency":"AUD"}`, "another value"},
		{open, `{"owner":"a","currency":"GBX"}`, "another value"},
		{open, `{"owner":"a","currency":"USDT"}`, "another value"},
		{place, `{"total":1,"speed":"inactive"}`, "another value"},
		{place, `{"total":1,"speed":"A-"}`, "another value"},
	})
}

func TestNamesAndIDs(t *testing.T) {
	t.Parallel()
	const one = `{"amount":1}`
	runMends(t, []mend{
		{"Account.DEPOSIT.alice", one, "aggregate_name command_name", deposit + " " + one},
		{"shop.placeOrder.1", `{"total":1}`, "command_name", place + ` {"total":1}`},
		{"acount.deposit.alice", one, "aggregate_name?", deposit + " " + one},
		{"account.depsoit.alice", `{"amount":"1",}`, "command_name? trailing_comma quoted_number", deposit + " " + one},
		{"account.deposit.Alice", one, "id_twin?", deposit + " " + one},
		{"account.deposit.alice ", one, "id_twin?", deposit + " " + one},
		{"account.deposit." + strings.ToUpper(someUUID), one, "id_twin", "account.deposit." + someUUID + " " + one},
		{transfer, `{"to":" Bob","amount":1}`, "id_twin?", `{"to":"bob","amount":1}`},
	})
	runRefusals(t, []refusal{
		{"account.credit.alice", one, "no command has a name close"},
		{"account.deposit2.alice", one, "no command has a name close"},
		{"shop.unfreeze.1", `{}`, "no command has a name close"},
		{"shop.flock.1", `{}`, `could be "block" or "clock"`},
		{"bank.deposit.alice", one, "no aggregate has a name close"},
		{"account.deposit.Carol", one, `could be "CAROL" or "carol"`},
		{"account.deposit.alise", one, "does not exist"},
		{"account.deposit.", one, "invalid_identity"},
		{transfer, `{"to":"Bob","amount":1,"reference":"Bob"}`, "2 places"},
		{transfer, `{"to":"Alice","amount":1}`, "same account"},
		// Short funds never turn a withdrawal into anything else.
		{"account.withdrw.alice", `{"amount":501}`, "insufficient funds"},
		{"account.withdraw.alice", `{"amount":"501"}`, "insufficient funds"},
	})
}

func TestApplicationRules(t *testing.T) {
	t.Parallel()
	const pounds = `{"amount":5,"currency":"GBP"}`
	runMends(t, []mend{
		{payment, `{"amount":5,"currency":"UKP"}`, "application_rule", pounds},
		{payment, `{"currency":"UKP","amount":5,}`, "trailing_comma application_rule", pounds},
		{payment, `{"currency":"UKP","amount":"5"}`, "quoted_number application_rule", pounds},
		{payment, `amount=5`, "application_rule", `{"amount":5,"currency":"USD"}`},
		{payment, `{"amount":5,"currency":"$"}`, "application_rule?", `{"amount":5,"currency":"USD"}`},
		{payment, `{"amount":5,"currency":"GBP","memo":"!second"}`, "application_rule", pounds},
		// The rule is sure, but has not seen what it drops.
		{payment, `{"amount":5,"currency":"UKP","mem":"m"}`, "application_rule?", pounds},
		{payment, `{"amount":5,"currency":"UKP","me`, "application_rule?", pounds},
	})
	runRefusals(t, []refusal{
		{payment, `{"amount":5,"currency":"USD","memo":"!panic"}`, "panic: in a rule"},
		{payment, `{"amount":5,"currency":"USD","memo":"!same"}`, "gets no further"},
		{payment, `{"amount":5,"currency":"USD","memo":"!forever"}`, "stops after 24 rounds"},
	})
}
