package cli

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"

	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/console"
	"github.com/settle/settle/internal/server"
)

const (
	usualAdminAddr = "127.0.0.1:8080"
	adminOff       = "off"
)

// AdminFlags place and protect the console and the JSON API.
type AdminFlags struct {
	AdminAddr  string `group:"Console" placeholder:"127.0.0.1:8080" help:"Address of the console and the JSON API, or off. Port 0 picks a free one."`
	AdminToken string `group:"Console" placeholder:"TOKEN" help:"Secret that the console and the API ask for. Needed on any address but loopback."`
	AdminURL   string `group:"Console" placeholder:"URL" help:"Where browsers find the console behind a proxy, such as https://ops.example.com/settle."`
}

func (f AdminFlags) checkAdmin() error {
	if f.AdminAddr == adminOff {
		return nil
	}
	addr := cmp.Or(f.AdminAddr, usualAdminAddr)
	if err := program.CheckAddr("--admin-addr", addr); err != nil {
		return err
	}
	_, err := console.ParsePublicURL(f.AdminURL, f.AdminToken)
	return cmp.Or(console.CheckAccess(addr, f.AdminToken), err)
}

// listen fails if an address from --admin-addr is taken. If the default address is
// taken it uses a free port, since that is no reason to leave commands undecided.
func (f AdminFlags) listen(ctx context.Context, usual string, logger *slog.Logger) (net.Listener, error) {
	listener, err := console.Listen(ctx, cmp.Or(f.AdminAddr, usual), f.AdminToken)
	if err != nil && f.AdminAddr == "" {
		logger.Warn("the console's usual address is taken, so it will use a free port: set --admin-addr", "error", err)
		listener, err = console.Listen(ctx, "127.0.0.1:0", f.AdminToken)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: choose another --admin-addr, where port 0 picks a free one", err)
	}
	return listener, nil
}

// console returns the console's service, unless it is off. The console starts
// last and so stops first, while the consumer still decides what requests wait for.
func (c *RunCmd) console(env *Env, dev *Dev) []server.Factory {
	if c.AdminAddr == adminOff {
		return nil
	}
	return []server.Factory{func(ctx context.Context, h *server.Host) (server.Service, error) {
		listener, err := c.listen(ctx, usualAdminAddr, h.Logger)
		if err != nil {
			return nil, err
		}
		consumer := c.Consumer
		consumer.Registry = env.Registry
		config := console.ConfigFor(ctx, h, consumer)
		config.Listener, config.Token = listener, c.AdminToken
		config.PublicURL, _ = console.ParsePublicURL(c.AdminURL, c.AdminToken) // checkAdmin has passed it
		admin, err := console.New(config)
		if err != nil {
			_ = listener.Close() // it has served nobody
			return nil, err
		}
		h.Logger.Info("serving the console and /api/v1", "admin_addr", listener.Addr().String())
		if dev != nil {
			env.Notef("\nConsole: %s\n\n", admin.URL())
		}
		return admin, nil
	}}
}
