package asyncapi_test

import (
	"encoding/json"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/settle/settle/handlers"
	"github.com/settle/settle/handlers/ledger"
	"github.com/settle/settle/internal/cli/asyncapi"
	"github.com/settle/settle/internal/engine"
	"github.com/settle/settle/internal/test/must"
)

type folder struct {
	ID       uuid.UUID `json:"id"`
	Children []folder  `json:"children"`
}

type plant struct {
	Root *folder `json:"the root/top"`
}

// follow returns what a JSON pointer names, or nil.
func follow(value any, pointer string) any {
	for _, token := range strings.Split(pointer, "/")[1:] {
		token = strings.NewReplacer("~1", "/", "~0", "~").Replace(must.Get(url.PathUnescape(token)))
		switch container := value.(type) {
		case map[string]any:
			value = container[token]
		case []any:
			value = container[must.Get(strconv.Atoi(token))]
		default:
			return nil
		}
	}
	return value
}

func TestDescribe(t *testing.T) {
	trees := handlers.NewAggregate[struct{}]("tree")
	handlers.Create(trees, "plant", func(*handlers.Context, struct{}, plant) (handlers.Events, error) { return nil, nil })
	registry := must.Get(engine.NewRegistry(engine.Group{ledger.Aggregate(), trees}))
	data := must.Get(json.Marshal(must.Get(asyncapi.Describe("bank", "v1", registry.Aggregates(), []string{"Tenant"}))))
	t.Logf("%s", data)
	var document any
	if err := json.Unmarshal(data, &document); err != nil {
		t.Fatal(err)
	}
	const root = "#/components/schemas/cmd.tree.plant/properties/the%20root~1top/anyOf/0"
	for pointer, want := range map[string]string{
		"#/channels/cmd.account.deposit/address":                                   "bank.cmd.account.deposit.{id}",
		"#/channels/evt.account.deposited/address":                                 "bank.evt.account.deposited.{id}",
		"#/operations/cmd.account.deposit/action":                                  "receive",
		"#/operations/cmd.account.deposit/reply/address/location":                  "$message.header#/Settle-Reply-To",
		"#/operations/evt.account.deposited/action":                                "send",
		"#/components/messages/cmd.account.deposit/headers/properties/Tenant/type": "string",
		"#/components/schemas/cmd.account.deposit/properties/amount/type":          "integer",
		"#/components/schemas/verdict/properties/outcome/type":                     "string",
		root + "/properties/id/format":                                             "uuid",
		root + "/properties/children/items/$ref":                                   root,
	} {
		if got := follow(document, pointer); got != want {
			t.Errorf("%s: got %v, want %s", pointer, got, want)
		}
	}
	for _, ref := range regexp.MustCompile(`"\$ref":"([^"]*)"`).FindAllStringSubmatch(string(data), -1) {
		if _, ok := follow(document, ref[1]).(map[string]any); !ok || !strings.HasPrefix(ref[1], "#/") {
			t.Errorf("%s leads nowhere", ref[1])
		}
	}
}
