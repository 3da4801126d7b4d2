//go:build deploy

package deploy

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
)

// everything turns on each option of the chart.
const everything = "settleNamespace=bank,check.enabled=true,autoscaling.enabled=true,serviceMonitor.enabled=true,alerts.enabled=true,dashboard.enabled=true," +
	"console.tokenSecret=console,tracing.endpoint=http://collector:4318,listenOnPodIP=true,imagePullSecrets[0].name=registry," +
	"networkPolicy.enabled=true,networkPolicy.metricsFrom[0].podSelector.matchLabels.app=prometheus," +
	"networkPolicy.consoleFrom[0].ipBlock.cidr=10.0.0.0/8,networkPolicy.egress[0].ports[0].port=5432," +
	"database.tls.secret=pg,nats.tls.secret=tls,nats.tls.cert=tls.crt,nats.tls.key=tls.key,nats.auth.secret=user," +
	"migration.nats.auth.type=token,consumer.nodeSelector.disk=ssd,consumer.args[0]=--max-attempts=5,consumer.envFrom[0].secretRef.name=more," +
	"relay.image.repository=example.test/relay,env[0].name=TZ,env[0].value=UTC,podLabels.team=money,podAnnotations.note=text," +
	"nats.domain=hub,streams.maxBytes=10000000000,consumer.annotations.owner=us,migration.annotations.owner=us," + appPort + "," + sidecar + "," +
	"migration.sidecars[0].name=proxy,migration.sidecars[0].image=proxy,relay.initContainers[0].name=first,relay.initContainers[0].image=first," +
	"networkPolicy.portsFrom[0].podSelector.matchLabels.app=ingress"

const (
	appPort  = "consumer.ports[0].name=http,consumer.ports[0].containerPort=8000"
	sidecar  = "consumer.sidecars[0].name=proxy,consumer.sidecars[0].image=proxy"
	embedded = "consumer.embedded=true,consumer.command[0]=/shop,consumer.args[0]=serve,consumer.cli[0]=/shopctl"
	mesh     = "podAnnotations.inject=on,migration.podAnnotations.inject=off"
)

func TestValuesShapeTheManifests(t *testing.T) {
	t.Parallel()
	run(t, "", "helm", "lint", "--strict", "chart", "--set="+image+","+everything)
	for _, c := range []struct{ settings, object, want string }{
		{"autoscaling.enabled=true,streams.partitions=4", "HorizontalPodAutoscaler/bank-consumer", `"maxReplicas":4`},
		{"autoscaling.enabled=true,streams.partitions=1", "HorizontalPodAutoscaler/bank-consumer", `"minReplicas":1`},
		{"streams.partitions=4", migration, `"--partitions=4","--event-max-age`}, // the program chooses the replicas
		{"streams.replicas=5", migration, `"--replicas=5"`},
		{"consumer.drainSeconds=60", consumer, `"terminationGracePeriodSeconds":85`},
		{"consumer.command[0]=/app", migration, `"command":["/app"]`},
		{"image.digest=sha256:" + strings.Repeat("a", 64) + ",relay.image.repository=other", relay, `"image":"other:1"`},
		{"image.digest=sha256:" + strings.Repeat("a", 64) + ",relay.image.pullPolicy=Always", relay, `"image":"example.test/settle@sha256:a`},
		{"console.port=8081", consumer, `"--admin-addr=127.0.0.1:8081"`},
		{"podDisruptionBudget.maxUnavailable=25%", "PodDisruptionBudget/bank-relay", `"maxUnavailable":"25%"`},
		{"migration.database.secret=owner", migration, `{"key":"DATABASE_URL","name":"owner"}`},
		{"migration.database.secret=owner", consumer, `{"key":"DATABASE_URL","name":"settle"}`},
		{"check.enabled=true", "Job/bank-check", `"helm.sh/hook":"pre-upgrade"`},
		{"check.enabled=true,check.args[0]=--since=1d", "Job/bank-check", `"args":["check","--since=1d"]`},
		{"check.enabled=true,check.database.secret=reader", "Job/bank-check", `{"key":"DATABASE_URL","name":"reader"}`},
		{everything, "PrometheusRule/bank", `job=\"money/bank\"`},
		{everything, migration, `"--stream-max-bytes=10000000000"`},
		{everything, relay, `{"name":"SETTLE_NATS_DOMAIN","value":"hub"}`},
		{everything, relay, `"initContainers":[{"image":"first","name":"first","securityContext":{`},
		{everything, consumer, `"annotations":{"owner":"us"}`},
		{everything, "NetworkPolicy/bank", `"ports":[{"port":"http","protocol":"TCP"}]`},
		{"nats.apiPrefix=JS.a.API", migration, `{"name":"SETTLE_NATS_API_PREFIX","value":"JS.a.API"}`},
		{mesh, migration, `"annotations":{"inject":"off"}`},
		{mesh, consumer, `"annotations":{"inject":"on"}`},
		{"fullnameOverride=shop", "Deployment/shop-consumer", `"app.kubernetes.io/instance":"bank"`},
		{embedded, consumer, `"args":["serve"],"command":["/shop"]`},
		{embedded, migration, `"command":["/shopctl"]`},
		{appPort, "Service/bank-app", `"port":8000`},
		{appPort, consumer, `"terminationGracePeriodSeconds":35`},
		{image, migration, `"backoffLimit":0`}, // a second attempt of 240 s would outlast Helm's 300
		{everything, "ServiceMonitor/bank", `"replacement":"money/bank"`},
	} {
		if got := render(t, c.settings)[c.object].String(); !strings.Contains(got, c.want) {
			t.Errorf("with %s, %s lacks %s:\n%s", c.settings, c.object, c.want, got)
		}
	}
	for settings, want := range map[string]string{
		"image.repository=":               "set image.repository",
		"consumer.replica=3":              "replica",
		"streams.partitions=0":            "partitions",
		"settleNamespace=Bank":            "settleNamespace",
		"namespace=production":            "namespace", // it must not be taken for the namespace of Kubernetes
		"database.url=postgres:":          "url",
		"consumer.embedded=true":          "needs consumer.cli",
		"fullnameOverride=Shop":           "fullnameOverride",
		"streams.maxBytes=10":             "maxBytes",
		"consumer.sidecars[0].name=proxy": "image",
		"alerts.enabled=true":             "needs serviceMonitor.enabled",
	} {
		if _, err := try("", "helm", "template", "bank", "chart", "--set="+image, "--set="+settings); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gives %v", settings, err)
		}
	}
	if out, err := try("image: {repository: r, tag: 2.0}", "helm", "template", "bank", "chart", "--values=-"); err == nil || !strings.Contains(err.Error(), "quote") {
		t.Errorf("a tag that YAML takes for a number gives %v, and the image %q", err, regexp.MustCompile(`image: .*`).FindString(out))
	}
}

func TestTheChartSuitsEachVersionOfKubernetes(t *testing.T) {
	t.Parallel()
	const settings = "console.tokenSecret=console,consumer.preStopSeconds=1," + sidecar
	for version, wants := range map[string][]string{
		"1.27":             {`"preStop":{"exec":{"command":["consumer","sleep","1s"]}}`, `},{"image":"proxy","name":"proxy","securityContext"`},
		"1.29":             {`"preStop":{"exec"`, `"initContainers":[{"image":"proxy","name":"proxy","restartPolicy":"Always"`},
		"v1.30.2-eks-1552": {`"preStop":{"sleep":{"seconds":1}}`, `"restartPolicy":"Always"`},
	} {
		got := renderFor(t, version, settings)[consumer].String()
		for _, want := range wants {
			if !strings.Contains(got, want) || strings.Count(got, `"name":"proxy"`) != 1 {
				t.Errorf("on %s, the consumer lacks %s, or has not one sidecar:\n%s", version, want, got)
			}
		}
	}
	began := time.Now()
	run(t, "", filepath.Join(bin, "consumer"), "sleep", "1s")
	if took := time.Since(began); took < time.Second {
		t.Errorf("the hook returned after %s", took)
	}
	if _, err := try("", "helm", "template", "bank", "chart", "--kube-version=1.28", "--set="+image+","+everything); err == nil || !strings.Contains(err.Error(), "from ending") {
		t.Errorf("a job's sidecar on 1.28 gives %v", err)
	}
	if got := render(t, sidecar); strings.Contains(got[consumer].String(), "preStop") || strings.Contains(got[migration].String(), "proxy") {
		t.Error("a consumer with no Service delays its stop, or the job has its sidecar")
	}
}

// startAPIServer returns the flag that points kubectl and helm at it.
func startAPIServer(t *testing.T) (kubeconfig string) {
	dir, certs := t.TempDir(), newCertificates(t)
	local := func() string { return fmt.Sprintf("http://127.0.0.1:%d", freePort()) }
	store, peer, port := local(), local(), freePort()
	start(t, exec.Command("etcd", "--data-dir="+dir, "--listen-client-urls="+store, "--advertise-client-urls="+store,
		"--listen-peer-urls="+peer, "--initial-advertise-peer-urls="+peer, "--initial-cluster=default="+peer))
	server := start(t, exec.Command("kube-apiserver", "--etcd-servers="+store, "--endpoint-reconciler-type=none",
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", fmt.Sprint("--secure-port=", port), "--service-cluster-ip-range=10.96.0.0/16",
		"--tls-cert-file="+certs.cert, "--tls-private-key-file="+certs.key, "--client-ca-file="+certs.cert, "--authorization-mode=AlwaysAllow",
		"--service-account-issuer=test", "--service-account-key-file="+certs.key, "--service-account-signing-key-file="+certs.key))
	kubeconfig = "--kubeconfig=" + write(filepath.Join(t.TempDir(), "config"), fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:%d", "certificate-authority": %[2]q}}],
		"users": [{"name": "u", "user": {"client-certificate": %[2]q, "client-key": %q}}],
		"contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "money"}}]}`, port, certs.cert, certs.key))
	server.await(t, "kube-apiserver", func() bool {
		_, err := try("", "kubectl", kubeconfig, "get", "--raw=/readyz")
		return err == nil
	})
	return kubeconfig
}

// The Prometheus Operator's kinds, without its schemas.
const standIn = `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "%ss.monitoring.coreos.com"},
	"spec": {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"plural": "%[1]ss", "kind": %q},
	"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`

func TestKubernetesAcceptsTheChartAsRestricted(t *testing.T) {
	t.Parallel()
	kubeconfig := startAPIServer(t)
	kubectl := func(stdin string, args ...string) {
		t.Helper()
		run(t, stdin, append([]string{"kubectl", kubeconfig, "--warnings-as-errors"}, args...)...)
	}
	kubectl("", "create", "namespace", "money")
	kubectl("", "label", "namespace", "money", "pod-security.kubernetes.io/enforce=restricted", "pod-security.kubernetes.io/warn=restricted")
	kubectl("", "create", "serviceaccount", "default")
	for _, kind := range []string{"ServiceMonitor", "PrometheusRule"} {
		kubectl(fmt.Sprintf(standIn, strings.ToLower(kind), kind), "create", "-f-")
	}
	kubectl("", "wait", "--for=condition=Established", "crd", "--all")

	// No controller runs here, so the test makes each workload's pod.
	admit := func(o object) error {
		template := o.at("spec", "template")
		pod := object{"apiVersion": "v1", "kind": "Pod", "metadata": object{"name": "pod", "labels": template.at("metadata", "labels")}, "spec": template["spec"]}
		_, err := try(pod.String(), "kubectl", kubeconfig, "create", "--dry-run=server", "-f-")
		return err
	}
	if err := admit(render(t, "securityContext.allowPrivilegeEscalation=true")[consumer]); err == nil || !strings.Contains(err.Error(), "violates PodSecurity") {
		t.Fatalf("the namespace is not restricted: %v", err)
	}
	for _, objects := range []map[string]object{render(t), render(t, everything), renderFor(t, "1.27", embedded, appPort, sidecar)} {
		var all string
		for _, o := range objects {
			all += o.String()
		}
		kubectl(all, "create", "--dry-run=server", "--validate=strict", "-f-")
		for _, workload := range []string{migration, consumer, relay} {
			if err := admit(objects[workload]); err != nil {
				t.Errorf("%s: %v", workload, err)
			}
		}
	}
	for _, settings := range []string{image, image + "," + everything} {
		run(t, "", "helm", kubeconfig, "upgrade", "--install", "bank", "chart", "--no-hooks", "--set="+settings)
	}
	kubectl("", "get", consumer, relay, "PrometheusRule/bank", "PodDisruptionBudget/bank-consumer")

	// The documented way to run a subcommand with the migration's rights.
	script := block(t, "kubernetes.md", "sh", "helm get hooks")
	run(t, "", "env", "KUBECONFIG="+strings.TrimPrefix(kubeconfig, "--kubeconfig="), "bash", "-euo", "pipefail", "-c", script)
	job := run(t, "", "kubectl", kubeconfig, "get", "job/bank-rebuild", "--output=jsonpath={.spec.template.spec.containers[0].args}")
	if job != `["projections","rebuild","balances"]` {
		t.Errorf("the job has the arguments %s", job)
	}
}
