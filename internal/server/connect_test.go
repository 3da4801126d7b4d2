package server

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nkeys"

	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func tempFile(t *testing.T, content []byte) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// selfSigned returns a certificate that serves as authority, server and client.
func selfSigned(t *testing.T) (cert, key string) {
	private := must.Get(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	der := must.Get(x509.CreateCertificate(rand.Reader, template, template, private.Public(), private))
	return tempFile(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})),
		tempFile(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must.Get(x509.MarshalPKCS8PrivateKey(private))}))
}

func TestEachKindOfNATSLogin(t *testing.T) {
	t.Parallel()
	operator, account, user := must.Get(nkeys.CreateOperator()), must.Get(nkeys.CreateAccount()), must.Get(nkeys.CreateUser())
	creds := func(issuer nkeys.KeyPair) string {
		return tempFile(t, must.Get(jwt.FormatUserConfig(must.Get(jwt.NewUserClaims(must.Get(user.PublicKey())).Encode(issuer)), must.Get(user.Seed()))))
	}
	cert, key := selfSigned(t)
	tlsBlock := fmt.Sprintf("tls { cert_file: %q, key_file: %q, ca_file: %[1]q, timeout: 60, verify: ", cert, key)
	for name, c := range map[string]struct {
		config       string
		right, wrong NATS
	}{
		"token":    {`authorization { token: "right", timeout: 60 }`, NATS{Token: "right"}, NATS{Token: "hunter2"}},
		"password": {`authorization { user: u, password: "right", timeout: 60 }`, NATS{URL: "u:right@"}, NATS{URL: "u:hunter2@"}},
		"nkey": {
			fmt.Sprintf("authorization { users: [{nkey: %s}], timeout: 60 }", must.Get(user.PublicKey())),
			NATS{NKey: tempFile(t, must.Get(user.Seed()))},
			NATS{NKey: tempFile(t, must.Get(must.Get(nkeys.CreateUser()).Seed()))},
		},
		"creds": {
			fmt.Sprintf("operator: %q\nresolver: MEMORY\nresolver_preload: { %s: %q }", must.Get(jwt.NewOperatorClaims(must.Get(operator.PublicKey())).Encode(operator)),
				must.Get(account.PublicKey()), must.Get(jwt.NewAccountClaims(must.Get(account.PublicKey())).Encode(operator))),
			NATS{Creds: creds(account)},
			NATS{Creds: creds(must.Get(nkeys.CreateAccount()))},
		},
		"authority":          {tlsBlock + "false }", NATS{CA: cert}, NATS{}},
		"client certificate": {tlsBlock + "true }", NATS{CA: cert, Cert: cert, Key: key}, NATS{CA: cert}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			options := must.Get(server.ProcessConfigFile(tempFile(t, []byte(c.config))))
			options.Host, options.Port, options.NoSigs, options.NoLog = "127.0.0.1", server.RANDOM_PORT, true, true
			s := must.Get(server.NewServer(options))
			s.Start()
			t.Cleanup(s.Shutdown)
			if !s.ReadyForConnections(testenv.Patience) {
				t.Fatal("the server did not start")
			}
			c.right.URL, c.wrong.URL = "nats://"+c.right.URL+s.Addr().String(), "nats://"+c.wrong.URL+s.Addr().String()
			must.Get(c.right.Connect("test", "_INBOX")).Close()

			// A server that hangs up on a client may outrun its own explanation, so one try proves nothing.
			var err error
			testenv.Eventually(t, "a refusal for good", func() bool {
				_, err = c.wrong.Connect("test", "_INBOX")
				return !errors.IsRetryable(err)
			})
			if err == nil || !strings.Contains(err.Error(), "; check ") || strings.Contains(err.Error(), "hunter2") {
				t.Errorf("got %v", err)
			}
		})
	}
}
