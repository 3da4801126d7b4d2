//go:build deploy

package deploy

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/must"
)

const image = "image.repository=example.test/settle,image.tag=1"

// An object is a rendered manifest.
type object map[string]any

func (o object) id() string { return fmt.Sprintf("%s/%s", o["kind"], o.at("metadata")["name"]) }

func (o object) at(path ...string) object {
	for _, key := range path {
		o, _ = o[key].(object)
	}
	return o
}

func (o object) String() string { return string(must.Get(json.Marshal(o))) }

// render returns the objects of the release "bank" by kind and name.
func render(t *testing.T, settings ...string) map[string]object {
	t.Helper()
	return renderFor(t, "1.33", settings...)
}

// renderFor is render for a version of Kubernetes.
func renderFor(t *testing.T, version string, settings ...string) map[string]object {
	t.Helper()
	text := run(t, "", "helm", "template", "bank", "chart", "--namespace=money", "--kube-version="+version, "--set="+strings.Join(append([]string{image}, settings...), ","))
	objects := map[string]object{}
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var o object
		if err := decoder.Decode(&o); errors.Is(err, io.EOF) {
			return objects
		} else if err != nil {
			t.Fatal(err)
		}
		objects[o.id()] = o
	}
}

type probe struct{ HTTPGet struct{ Path, Port string } }

// podSpec is what a kubelet needs to start a container.
type podSpec struct {
	EnableServiceLinks *bool
	Volumes            []struct {
		Name   string
		Secret struct {
			SecretName string
			Items      []struct{ Key, Path string }
		}
	}
	Containers [1]struct {
		Command, Args []string
		Env           []struct {
			Name, Value string
			ValueFrom   struct {
				SecretKeyRef *struct{ Name, Key string }
				FieldRef     struct{ FieldPath string }
			}
		}
		VolumeMounts []struct{ Name, MountPath string }
		Ports        []struct {
			Name          string
			ContainerPort int
		}
		LivenessProbe, ReadinessProbe probe
	}
}

// A release plays the kubelet for a rendered chart. A pod is a process with an
// address of its own on loopback, the rendered arguments, and no variable but
// the rendered ones.
type release struct {
	t       *testing.T
	objects map[string]object
	secrets map[string]string // by "secret/key"
	pods    int
}

func newRelease(t *testing.T, secrets map[string]string, settings ...string) *release {
	t.Helper()
	local := fmt.Sprintf("listenOnPodIP=true,secretsPath=%s,consumer.opsPort=%d,relay.opsPort=%d", t.TempDir(), freePort(), freePort())
	// These pods share one loopback, where a real pod has its own for the console.
	const console = "consumer.env[0].name=SETTLE_ADMIN_ADDR,consumer.env[0].value=127.0.0.1:0"
	return &release{t: t, secrets: secrets, objects: render(t, append(settings, local, console)...)}
}

func (r *release) secret(name, key string) string {
	value, ok := r.secrets[name+"/"+key]
	if !ok {
		r.t.Fatalf("there is no secret %s with the key %s", name, key)
	}
	return value
}

type pod struct {
	*process
	spec podSpec
	ip   string
}

// launch starts a workload's pod. Args, if given, replace its own, as in `kubectl exec`.
func (r *release) launch(workload string, args ...string) *pod {
	r.t.Helper()
	r.pods++
	p := &pod{ip: fmt.Sprintf("127.0.1.%d", r.pods)}
	must.Get(0, json.Unmarshal([]byte(r.objects[workload].at("spec", "template", "spec").String()), &p.spec))
	if links := p.spec.EnableServiceLinks; links == nil || *links {
		r.t.Fatalf("%s would get a SETTLE_ variable for each Service whose name starts with settle", workload)
	}
	c := p.spec.Containers[0]
	for _, mount := range c.VolumeMounts {
		for _, volume := range p.spec.Volumes {
			for _, item := range volume.Secret.Items {
				if path := filepath.Join(mount.MountPath, item.Path); volume.Name == mount.Name {
					write(path, r.secret(volume.Secret.SecretName, item.Key))
				}
			}
		}
	}
	cmd := exec.Command(filepath.Join(bin, c.Command[0]), c.Command[1:]...)
	var references []string
	for _, v := range c.Env {
		if ref := v.ValueFrom.SecretKeyRef; ref != nil {
			v.Value = r.secret(ref.Name, ref.Key)
		} else if v.ValueFrom.FieldRef.FieldPath == "status.podIP" {
			v.Value = p.ip
		}
		cmd.Env, references = append(cmd.Env, v.Name+"="+v.Value), append(references, "$("+v.Name+")", v.Value)
	}
	if args == nil {
		args = c.Args
	}
	for _, arg := range args {
		cmd.Args = append(cmd.Args, strings.NewReplacer(references...).Replace(arg))
	}
	cmd.Dir = r.t.TempDir()
	p.process = start(r.t, cmd)
	return p
}

// The workloads.
const (
	migration = "Job/bank-migrate"
	consumer  = "Deployment/bank-consumer"
	relay     = "Deployment/bank-relay"
)

// complete runs a pod that must succeed, and returns what it printed.
func (r *release) complete(workload string, args ...string) string {
	r.t.Helper()
	p := r.launch(workload, args...)
	if err := p.exit(r.t); err != nil {
		r.t.Fatalf("%s %s: %v\n%s", workload, args, err, p.log())
	}
	return p.log()
}

// serve returns a pod once its probes pass.
func (r *release) serve(workload string) *pod {
	r.t.Helper()
	p := r.launch(workload)
	c := p.spec.Containers[0]
	for _, probe := range []probe{c.LivenessProbe, c.ReadinessProbe} {
		p.await(r.t, workload+" to pass "+probe.HTTPGet.Path, func() bool { return p.passes(probe) })
	}
	return p
}

func (p *pod) addr(port string) string {
	for _, named := range p.spec.Containers[0].Ports {
		if named.Name == port {
			return fmt.Sprintf("%s:%d", p.ip, named.ContainerPort)
		}
	}
	panic("no port is named " + port)
}

func (p *pod) passes(probe probe) bool {
	status, _ := get("http://" + p.addr(probe.HTTPGet.Port) + probe.HTTPGet.Path)
	return status == http.StatusOK
}

func (r *release) terminate(pods ...*pod) {
	r.t.Helper()
	for _, p := range pods {
		p.Signal(syscall.SIGTERM)
		if err := p.exit(r.t); err != nil {
			r.t.Fatalf("after SIGTERM: %v", err)
		}
	}
}
