package deploy

import (
	"os"
	"os/exec"
	"regexp"
	"testing"

	"github.com/settle/settle/internal/test/must"
)

func TestComposeRunsTheNATSThatIsTested(t *testing.T) {
	t.Parallel()
	version := func(file, pattern string) string {
		return string(regexp.MustCompile(pattern).FindSubmatch(must.Get(os.ReadFile(file)))[1])
	}
	if pinned, tested := version("../docker-compose.yml", `image: nats:([\d.]+)`), version("../go.mod", `nats-server/v2 v(\S+)`); pinned != tested {
		t.Errorf("Compose runs NATS %s, and the tests %s", pinned, tested)
	}
}

// This one needs no Helm, so a renamed flag is noticed without the slow checks.
func TestTheChartPassesOnlyFlagsThatExist(t *testing.T) {
	t.Parallel()
	for template, subcommand := range map[string]string{"migration.yaml": "migrate", "deployments.yaml": "run"} {
		text, err := os.ReadFile("chart/templates/" + template)
		if err != nil {
			t.Fatal(err)
		}
		help, err := exec.CommandContext(t.Context(), "go", "run", "../cmd/consumer", subcommand, "--help").CombinedOutput()
		if err != nil {
			t.Fatalf("%v\n%s", err, help)
		}
		flags := regexp.MustCompile(`--([a-z-]+)=`).FindAllSubmatch(text, -1)
		if len(flags) == 0 {
			t.Errorf("%s has no flags", template)
		}
		for _, flag := range flags {
			if !regexp.MustCompile(`(?m)^\s+(-\w, )?--(\[no-\])?` + string(flag[1]) + `[= ]`).Match(help) {
				t.Errorf("%s passes --%s, which %s does not have", template, flag[1], subcommand)
			}
		}
	}
}
