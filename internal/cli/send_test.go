package cli

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"

	"github.com/settle/settle/internal/cli/program"
	"github.com/settle/settle/internal/test/must"
)

func TestTextIsReadByItsByteOrderMark(t *testing.T) {
	t.Parallel()
	const text = `{"owner":"Zoë 𝄞"}`
	for _, saved := range []encoding.Encoding{
		unicode.UTF8, unicode.UTF8BOM, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
	} {
		env := &Env{Env: &program.Env{Stdin: strings.NewReader(must.Get(saved.NewEncoder().String(text)))}}
		got, err := readText(t.Context(), env, "-", len(text)*widestEncoding)
		require.NoError(t, err, saved)
		require.Equal(t, text, string(got), saved)
	}
}
