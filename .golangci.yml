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
    - forbidigo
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
        linters: [gosec, noctx, errname, forbidigo]
      - path: (^|/)(bench|internal/test)/
        linters: [forbidigo]

  settings:
    exhaustive:
      default-signifies-exhaustive: true
    forbidigo:
      forbid:
        - pattern: ^jetstream\.New(WithDomain|WithAPIPrefix)?$
          msg: use broker.API.Open, which knows the domain or the API prefix
        - pattern: \.GetMsg$
          msg: use broker.GetStored or GetNext, which ask the leader and are safe on a leaf link
    gosec:
      excludes:
        - G104 # unchecked errors are errcheck's
        - G115 # flags every conversion between integer types
        - G204 # the dev stack runs programs that its user names
        - G304 # the tools open files that their user names
        - G404 # jitter and seeded tests need no secret randomness
        - G704 # the examples call the URLs that their user names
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

    # The layers of docs/architecture.md, from the bottom up. Tests may import any of them.
    depguard:
      rules:
        errors:
          files: ["${config-path}/errors/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - &errors github.com/settle/settle/errors
        values:
          files: ["${config-path}/event/**", "${config-path}/internal/base/**", "${config-path}/internal/wire/**", "!$test"]
          list-mode: lax
          allow:
            - *errors
            - &base github.com/settle/settle/internal/base
            - &event github.com/settle/settle/event$
            - &wire github.com/settle/settle/internal/wire
          deny:
            - &upward {pkg: github.com/settle/settle, desc: imports point down the layers}
        handlers:
          files: ["${config-path}/handlers/**", "${config-path}/internal/engine/**", "!$test"]
          list-mode: lax
          allow:
            - *errors
            - *base
            - *event
            - github.com/settle/settle/internal/wire$
            - &engine github.com/settle/settle/internal/engine
            - github.com/settle/settle/handlers
            - github.com/settle/settle/projection # it only declares
          deny:
            - *upward
            - {pkg: github.com/jackc/pgx, desc: handlers decide and do no I/O}
            - {pkg: github.com/nats-io, desc: handlers decide and do no I/O}
        storage:
          files: ["${config-path}/internal/store/**", "${config-path}/eventstore/**", "${config-path}/migrations/**", "!$test"]
          list-mode: lax
          allow:
            - *errors
            - *base
            - *event
            - *wire
            - *engine
            - github.com/settle/settle/internal/store
            - github.com/settle/settle/migrations
          deny:
            - *upward
        machinery:
          files: ["${config-path}/client/**", "${config-path}/projection/**", "${config-path}/outbox/**", "${config-path}/internal/consumer/**", "${config-path}/internal/relay/**", "${config-path}/internal/subscription/**", "${config-path}/internal/telemetry/**", "!$test"]
          list-mode: lax
          deny:
            - &root {pkg: github.com/settle/settle$, desc: imports point down the layers}
            - &cli {pkg: github.com/settle/settle/internal/cli, desc: imports point down the layers}
            - &console {pkg: github.com/settle/settle/internal/console, desc: imports point down the layers}
            - {pkg: github.com/settle/settle/internal/admin, desc: imports point down the layers}
        services:
          files: ["${config-path}/internal/admin/**", "${config-path}/internal/server/**", "!$test"]
          list-mode: lax
          deny:
            - *root
            - *cli
            - *console
        surfaces:
          files: ["${config-path}/internal/cli/**", "${config-path}/internal/console/**", "!$test"]
          list-mode: lax
          deny:
            - *root
        opt-in:
          files: [$all, "!$test", "!${config-path}/cmd/**", "!${config-path}/examples/**", "!${config-path}/bench/**", "!${config-path}/dev/**", "!${config-path}/settletest/**",
            "!${config-path}/internal/devstack/**", "!${config-path}/internal/test/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/settle/settle/dev$, desc: production binaries need not link the servers}
            - {pkg: github.com/settle/settle/internal/devstack$, desc: production binaries need not link the servers}
            - {pkg: github.com/nats-io/nats-server, desc: production binaries need not link the servers}
            - {pkg: github.com/settle/settle/settletest, desc: only tests import it}
            - {pkg: github.com/settle/settle/internal/test, desc: only tests import it}
        fault-checker:
          files: ["${config-path}/internal/test/faults/check/**"]
          list-mode: lax
          allow:
            - github.com/settle/settle/internal/test/faults/check
          deny:
            - {pkg: github.com/settle/settle, desc: the checker shares no code with what it checks}
