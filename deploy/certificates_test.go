//go:build deploy

package deploy

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/settle/settle/internal/test/must"
)

// certificates are the paths of a self-signed certificate for loopback, which
// serves as authority, server and client.
type certificates struct{ cert, key string }

func newCertificates(t *testing.T) certificates {
	key := must.Get(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "settle_service"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	dir := openDir(t)
	save := func(name, kind string, der []byte) string {
		return write(filepath.Join(dir, name), string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	c := certificates{
		cert: save("tls.crt", "CERTIFICATE", must.Get(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))),
		key:  save("tls.key", "EC PRIVATE KEY", must.Get(x509.MarshalECPrivateKey(key))),
	}
	// PostgreSQL takes only a key that is its own and private.
	must.Get(0, os.Chmod(c.key, 0o600))
	if os.Geteuid() == 0 {
		must.Get(0, os.Chown(c.key, serverUser(), -1))
	}
	return c
}

// serverUser is who PostgreSQL and PgBouncer run as when root starts them.
func serverUser() int { return must.Get(strconv.Atoi(must.Get(user.Lookup("postgres")).Uid)) }

// openDir returns a directory that serverUser can read.
func openDir(t *testing.T) string {
	dir := must.Get(os.MkdirTemp("", "settle-deploy-")) //nolint:usetesting // the test's own directory is private
	t.Cleanup(func() { os.RemoveAll(dir) })
	must.Get(0, os.Chmod(dir, 0o755))
	return dir
}
