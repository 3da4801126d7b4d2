// Package executable identifies the running program by its own bytes.
package executable

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
	"runtime"
	"sync"
)

// Digest is a hash of the executable, in at least 26 characters. If the executable cannot be
// read the digest is random, so that two different programs never share one.
var Digest = sync.OnceValue(func() string {
	path, _ := os.Executable() // without a path, Open fails
	if runtime.GOOS == "linux" {
		path = "/proc/self/exe" // still this program after a deploy has replaced its file
	}
	file, err := os.Open(path)
	if err != nil {
		return rand.Text()
	}
	defer file.Close()
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return rand.Text()
	}
	return hex.EncodeToString(hash.Sum(nil))
})
