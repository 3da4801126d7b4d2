package server

import (
	"fmt"
	"regexp"
	"runtime/debug"
	"sync"

	"github.com/settle/settle/internal/base/executable"
	"github.com/settle/settle/internal/wire"
)

// Every journal row stores the build's id, so it is kept short.
const (
	maxBuildBytes = 64
	hashDigits    = 12
)

// BuildID names the running program: by its version if it is a release, by its
// revision if it was built from a clean checkout, and otherwise by a hash of the
// executable. Two programs with different handlers never share a name.
var BuildID = sync.OnceValue(func() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		if id := sourceID(info); id != "" {
			return id
		}
	}
	return "x" + executable.Digest()[:hashDigits-1]
})

// CheckBuildID refuses an id that a user chose, unless it is short, plain text.
func CheckBuildID(id string) error {
	if len(id) > maxBuildBytes || wire.Printable(id, maxBuildBytes) != id {
		return fmt.Errorf("the build id must be at most %d bytes of printable text", maxBuildBytes)
	}
	return nil
}

var pseudoVersion = regexp.MustCompile(`\d{14}-([0-9a-f]{12})$`)

func sourceID(info *debug.BuildInfo) string {
	var revision string
	for _, setting := range info.Settings {
		switch {
		case setting.Key == "vcs.modified" && setting.Value == "true":
			return "" // the revision says nothing of the edits
		case setting.Key == "vcs.revision":
			revision = setting.Value[:min(hashDigits, len(setting.Value))]
		}
	}
	version := info.Main.Version
	if match := pseudoVersion.FindStringSubmatch(version); match != nil {
		return match[1]
	}
	if version == "" || version == "(devel)" {
		return revision
	}
	return version
}
