package program

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"strconv"
	"time"

	"github.com/alecthomas/kong"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/base/timespec"
	"github.com/settle/settle/internal/server"
	"github.com/settle/settle/internal/wire"
	"github.com/settle/settle/internal/wire/broker"
)

const maxReplicas = 5 // JetStream's limit

// Flags apply to every subcommand. Each flag of any subcommand is also the
// variable SETTLE_<FLAG>, unless it is tagged env:"-". That tag belongs on a flag
// that describes one call, such as an id or --yes, and is no setting.
type Flags struct {
	Version versionFlag `env:"-" help:"Print the build id and exit."`

	DatabaseURL string `group:"Connection" env:"DATABASE_URL" placeholder:"URL" help:"PostgreSQL, like postgres://user:password@host/database."`
	NATSURL     string `group:"Connection" name:"nats-url" env:"NATS_URL" placeholder:"URL" help:"NATS, like nats://host:4222. Separate several with commas."`
	Namespace   string `group:"Connection" placeholder:"${namespace}" help:"Prefix of subjects and streams, and name of the schema."`
	Dir         string `group:"Connection" placeholder:".settle" help:"Data directory of dev, whose servers are used if no URL is set."`
	NATSCreds   string `group:"Connection" name:"nats-creds" placeholder:"FILE" help:"NATS credentials file."`
	NATSNKey    string `group:"Connection" name:"nats-nkey" placeholder:"FILE" help:"File that holds an nkey seed."`
	NATSToken   string `group:"Connection" name:"nats-token" placeholder:"TOKEN" help:"NATS token."`
	NATSCA      string `group:"Connection" name:"nats-ca" placeholder:"FILE" help:"Certificates to trust for NATS, as PEM."`
	NATSCert    string `group:"Connection" name:"nats-cert" placeholder:"FILE" help:"Client certificate for NATS, as PEM."`
	NATSKey     string `group:"Connection" name:"nats-key" placeholder:"FILE" help:"Key of the client certificate, as PEM."`

	NATSDomain    string `group:"Connection" name:"nats-domain" placeholder:"NAME" help:"JetStream domain of the streams, as behind a leaf node."`
	NATSAPIPrefix string `group:"Connection" name:"nats-api-prefix" placeholder:"SUBJECT" help:"Prefix under which the account imports JetStream's API."`

	LogLevel  string `group:"Logs" enum:"debug,info,warn,error" default:"info" help:"One of ${enum}."`
	LogFormat string `group:"Logs" enum:"auto,text,json" default:"auto" help:"One of ${enum}. Auto is text on a terminal."`
	Build     string `group:"Logs" placeholder:"ID" help:"Name of this build, kept with every decision."`
}

type versionFlag bool

// BeforeReset runs before the other flags are checked, so that it works whatever they hold.
func (versionFlag) BeforeReset(k *kong.Kong, p *Program) error {
	if _, err := fmt.Fprintln(k.Stdout, k.Model.Name, cmp.Or(os.Getenv("SETTLE_BUILD"), p.Build, server.BuildID())); err != nil {
		return err
	}
	k.Exit(exitOK)
	return nil
}

func (p Program) defaultNamespace() string { return cmp.Or(p.Namespace, string(wire.DefaultNamespace)) }

// StreamFlags describe the streams, to the subcommands that may create them.
type StreamFlags struct {
	Partitions  *int         `group:"Streams" placeholder:"16" help:"Partitions of a new command stream. It must match an existing one, unless repartition has changed that."`
	Replicas    int          `group:"Streams" help:"Copies of each stream, when it is created. The default is 3 on a cluster, and otherwise 1."`
	EventMaxAge timespec.Age `group:"Streams" default:"7d" help:"How long NATS keeps events, when their stream is created."`

	StreamMaxBytes int64 `group:"Streams" placeholder:"BYTES" help:"Limit on the size of each stream, when it is created. The default is none."`
}

// Validate implements kong's check of a parsed struct.
func (f StreamFlags) Validate() error {
	switch {
	case f.Partitions != nil && (*f.Partitions < 1 || *f.Partitions > broker.MaxPartitions):
		return fmt.Errorf("--partitions must be from 1 to %d", broker.MaxPartitions)
	case f.Replicas < 0 || f.Replicas > maxReplicas:
		return fmt.Errorf("--replicas must be from 1 to %d", maxReplicas)
	case time.Duration(f.EventMaxAge) < time.Second:
		return errors.New("--event-max-age must be at least 1s")
	case f.StreamMaxBytes != 0 && f.StreamMaxBytes < broker.MinStreamBytes:
		return fmt.Errorf("--stream-max-bytes must be at least %d", broker.MinStreamBytes)
	}
	return nil
}

// ServeFlags belong to the subcommands that run until they are stopped.
type ServeFlags struct {
	OpsAddr string `placeholder:":${ops_port}" help:"Address of /healthz, /readyz and /metrics. Port 0 picks a free one."`
	Migrate bool   `default:"true" negatable:"" help:"Create the schema and the streams at start. With --migrate=false they are only checked."`
	Pprof   bool   `help:"Serve Go profiles under /debug/pprof/ at --ops-addr."`

	Streams StreamFlags `embed:""`
}

// Validate implements kong's check of a parsed struct.
func (f ServeFlags) Validate() error {
	if f.OpsAddr != "" {
		if err := CheckAddr("--ops-addr", f.OpsAddr); err != nil {
			return err
		}
	}
	return f.Streams.Validate()
}

// CheckAddr refuses a flag's value unless it is a port to listen on, with or without a host.
func CheckAddr(flag, addr string) error {
	_, port, err := net.SplitHostPort(addr)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return fmt.Errorf("%s must be like :9090 or 127.0.0.1:9090, not %q", flag, addr)
	}
	return nil
}
