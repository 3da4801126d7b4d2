package erasure_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/settle/settle"
	"github.com/settle/settle/errors"
	"github.com/settle/settle/internal/test/must"
	"github.com/settle/settle/internal/test/testenv"
)

func TestAProgramForgetsFromGoAndOverHTTP(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	service := must.Get(settle.New(r.app(), settle.Options{
		Namespace: string(r.Namespace), DatabaseURL: r.DatabaseURL, NATSURL: r.NATSURL, Relay: true, Build: "test", Logger: r.Logger,
	}))
	_, err := service.Forget(t.Context(), "customer", "a1")
	require.Equal(t, errors.CodeUnavailable, errors.CodeOf(err))
	testenv.Serve(t, service.Run)
	testenv.Eventually(t, "the service to start", func() bool { return service.Ready() == nil })
	r.enrol("a1", ann)
	r.enrol("b2", bob)

	require.True(t, must.Get(service.Forget(t.Context(), "customer", "a1")).Finished)
	require.Empty(t, r.places(ann))
	_, err = service.Forget(t.Context(), "customer", "c3")
	require.Equal(t, errors.CodeNotFound, errors.CodeOf(err))

	console := service.Console("/admin", func(*http.Request) string { return "dpo" })
	expect := func(method, path, body string, status int, text string) {
		t.Helper()
		request, answer := httptest.NewRequest(method, "/admin/api/v1/"+path, strings.NewReader(body)), httptest.NewRecorder()
		request.Header.Set("Content-Type", "application/json")
		console.ServeHTTP(answer, request)
		require.Contains(t, answer.Body.String(), text)
		require.Equal(t, status, answer.Code)
	}
	expect("POST", "aggregates/customer/b2/forget", ``, 400, "cannot be undone")
	expect("POST", "aggregates/customer/c3/forget", `{"yes":true}`, 404, "no trace")
	expect("POST", "aggregates/customer/b2/forget", `{"dry_run":true,"yes":true}`, 200, `"dry_run":true,"finished":false,"events":2`)
	require.NotEmpty(t, r.places(bob))
	expect("POST", "aggregates/customer/b2/forget", `{"yes":true}`, 200, `"finished":true,"events":2`)
	require.Empty(t, r.places(bob))
	expect("GET", "erasures", ``, 200, `"subject":"customer/b2","actor":"dpo (api`)
}
