package pull

import "testing"

func TestParseDelivery(t *testing.T) {
	for reply, prefix := range map[string]string{
		"$JS.ACK.S.c.1.2.3.4.5":                "$JS.ACK.S.c.",
		"$JS.ACK.domain.hash.S.c.1.2.3.4.5":    "$JS.ACK.domain.hash.S.c.",
		"$JS.ACK.domain.hash.S.c.1.2.3.4.5.xy": "$JS.ACK.domain.hash.S.c.",
		"$JS.ACK.S.c.1.2":                      "",
		"_INBOX.x":                             "",
	} {
		got, gotPrefix, err := parseDelivery(reply)
		if want := (Delivery{Count: 1, Seq: 2, Number: 3, Stored: 4, Pending: 5}); (err == nil) != (prefix != "") || gotPrefix != prefix || err == nil && got != want {
			t.Errorf("%s: got %+v, %v", reply, got, err)
		}
	}
}
