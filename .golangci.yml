version: "2"

run:
  tests: true
  build-tags: [browser, deploy]
  allow-parallel-runners: true

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable:
    - gofumpt

linters:
  default: none
  enable:
    - bodyclose
    - depguard
    - durationcheck
    - errcheck
    - errname
    - errorlint
    - exhaustive
    - gocritic
    - gosec
    - govet
    - ineffassign
    - misspell
    - modernize
    - nilerr
    - noctx
    - nolintlint
    - revive
    - sloglint
    - staticcheck
    - unconvert
    - unused
    - usetesting

  exclusions:
    presets:
      - std-error-handling # Close, Flush, Remove and printing
    rules:
      - path: _test\.go
        linters: [gosec, noctx, errname]

  settings:
    exhaustive:
      default-signifies-exhaustive: true
    gosec:
      excludes:
        - G104 # unchecked errors are errcheck's
        - G115 # flags every conversion between integer types
        - G204 # the dev stack runs programs that its user names
        - G304 # the tools open files that their user names
        - G404 # jitter and seeded tests need no secret randomness
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: blank-imports
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,testing.TB,*testing.B"}]
        - name: context-keys-type
        - name: dot-imports
        - name: error-naming
        - name: error-return
        - name: errorf
        - name: exported
        - name: indent-error-flow
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: superfluous-else
        - name: time-naming
        - name: unexported-return
        - name: unreachable-code
        - name: var-declaration
        - name: var-naming
    sloglint:
      no-mixed-args: true
      static-msg: true
      key-naming-case: snake

    # The layers, from the bottom up. Tests may import any of them.
    depguard:
      rules:
        errors:
          files: ["${config-path}/errors/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - &errors github.com/settle/settle/errors
        adapters:
          files: ["${config-path}/event/**", "${config-path}/internal/wire/**", "${config-path}/internal/postgres/**", "!$test"]
          list-mode: lax
          allow:
            - *errors
            - &newerr github.com/settle/settle/internal/newerr
            - &event github.com/settle/settle/event$
            - &wire github.com/settle/settle/internal/wire
          deny:
            - &upward {pkg: github.com/settle/settle, desc: imports point down the layers}
        tables:
          files: ["${config-path}/internal/journal/**", "${config-path}/internal/lease/**", "${config-path}/internal/eventsql/**", "${config-path}/internal/outgoing/**", "!$test"]
          list-mode: lax
          allow:
            - *errors
            - *newerr
            - *event
            - *wire
            - &postgres github.com/settle/settle/internal/postgres
            - &journal github.com/settle/settle/internal/journal
            - &lease github.com/settle/settle/internal/lease
            - &eventsql github.com/settle/settle/internal/eventsql
            - &outgoing github.com/settle/settle/internal/outgoing
            - &engine github.com/settle/settle/internal/engine
            - github.com/settle/settle/internal/body
          deny:
            - *upward
        storage:
          files: ["${config-path}/eventstore/**", "${config-path}/migrations/**", "!$test"]
          list-mode: lax
          allow:
            - *errors
            - *newerr
            - *event
            - *wire
            - *postgres
            - *journal
            - *lease
            - *eventsql
            - *outgoing
            - *engine
            - &migrations github.com/settle/settle/migrations
          deny:
            - *upward
        handlers:
          files: ["${config-path}/handlers/**", "${config-path}/internal/engine/**", "${config-path}/internal/body/**", "!$test"]
          list-mode: lax
          allow:
            - *errors
            - *newerr
            - *event
            - *wire
            - *engine
            - &body github.com/settle/settle/internal/body
            - &handlers github.com/settle/settle/handlers
            - github.com/settle/settle/projection # it only declares
          deny:
            - *upward
            - {pkg: github.com/jackc/pgx, desc: handlers decide and do no I/O}
            - {pkg: github.com/nats-io, desc: handlers decide and do no I/O}
        public-faces:
          files: ["${config-path}/client/**", "${config-path}/projection/**", "${config-path}/outbox/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: github.com/settle/settle$, desc: imports point down the layers}
            - {pkg: github.com/settle/settle/internal/cli, desc: imports point down the layers}
            - {pkg: github.com/settle/settle/internal/console, desc: imports point down the layers}
            - {pkg: github.com/settle/settle/internal/runner, desc: imports point down the layers}
            - {pkg: github.com/settle/settle/internal/deadletter, desc: imports point down the layers}
            - {pkg: github.com/settle/settle/internal/repair, desc: imports point down the layers}
            - {pkg: github.com/settle/settle/internal/replay, desc: imports point down the layers}
        machinery:
          files: ["${config-path}/internal/runner/**", "${config-path}/internal/deadletter/**", "${config-path}/internal/repair/**", "${config-path}/internal/replay/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: github.com/settle/settle$, desc: imports point down the layers}
            - {pkg: github.com/settle/settle/internal/cli, desc: imports point down the layers}
            - {pkg: github.com/settle/settle/internal/console, desc: imports point down the layers}
        operator-surfaces:
          files: ["${config-path}/internal/cli/**", "${config-path}/internal/console/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: github.com/settle/settle$, desc: imports point down the layers}
        opt-in:
          files: [$all, "!$test", "!${config-path}/cmd/**", "!${config-path}/examples/**", "!${config-path}/bench/**", "!${config-path}/dev/**", "!${config-path}/settletest/**",
            "!${config-path}/internal/devstack/**", "!${config-path}/internal/testenv/**", "!${config-path}/internal/faults/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/settle/settle/dev, desc: production binaries need not link the servers}
            - {pkg: github.com/settle/settle/internal/devstack, desc: production binaries need not link the servers}
            - {pkg: github.com/nats-io/nats-server, desc: production binaries need not link the servers}
            - {pkg: github.com/settle/settle/settletest, desc: only tests import it}
            - {pkg: github.com/settle/settle/internal/testenv, desc: only tests import it}
        fault-checker:
          files: ["${config-path}/internal/faults/check/**"]
          list-mode: lax
          allow:
            - github.com/settle/settle/internal/faults/check
          deny:
            - {pkg: github.com/settle/settle, desc: the checker shares no code with what it checks}
