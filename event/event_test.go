package event_test

import (
	"fmt"

	"github.com/settle/settle/event"
)

func ExampleParseStreamID() {
	id := event.ParseStreamID("file/reports/2026.pdf")
	fmt.Println(id.Aggregate, id.ID, id.Validate())
	fmt.Println(event.StreamID{Aggregate: "file"}.Validate())
	// Output:
	// file reports/2026.pdf <nil>
	// aggregate id is empty
}
