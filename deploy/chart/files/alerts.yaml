# The rules of one service, whose consumers and relays are scraped as one job.
# docs/observability.md has a runbook entry under each alert's name.
groups:
  - name: settle
    rules:
      - alert: SettleDown
        expr: >-
          max by (job) (up{job="settle"}) == 0 or absent(up{job="settle"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No consumer or relay can be scraped.
          runbook: docs/observability.md#settledown
      - alert: SettleOutage
        expr: >-
          max by (job) (settle_outage{job="settle"}) == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A consumer cannot use PostgreSQL or NATS.
          runbook: docs/observability.md#settleoutage
      - alert: SettleNotStarted
        expr: >-
          settle_build_info{job="settle"} unless on (job, instance) (settle_outage{job="settle"} or settle_relay_leader{job="settle"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A process is still waiting for a server.
          runbook: docs/observability.md#settlenotstarted
      - alert: SettlePartitionsUnserved
        expr: >-
          max by (job) (settle_leases_held{job="settle",role="consumer"}) < max by (job) (settle_partitions{job="settle"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Some partitions have no consumer.
          runbook: docs/observability.md#settlepartitionsunserved
      - alert: SettleNoRelay
        expr: >-
          max by (job) (settle_leases_held{job="settle",role="relay"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No relay is publishing the outbox.
          runbook: docs/observability.md#settlenorelay
      - alert: SettleCommandsWaiting
        expr: >-
          max by (job) (settle_commands_oldest_age_seconds{job="settle"}) > 300 unless max by (job) (settle_paused{job="settle"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A command has waited over five minutes for its verdict. Run "consumer waiting".
          runbook: docs/observability.md#settlecommandswaiting
      - alert: SettleOutboxStale
        expr: >-
          max by (job, kind) (settle_outbox_oldest_age_seconds{job="settle"}) > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Something has waited over two minutes in the outbox.
          runbook: docs/observability.md#settleoutboxstale
      - alert: SettleMessagesSetAside
        expr: >-
          max by (job) (settle_outbox_set_aside{job="settle"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A message can never be published, and holds up its key. Run "consumer outbox".
          runbook: docs/observability.md#settlemessagessetaside
      - alert: SettleDeadLetters
        expr: >-
          max by (job) (settle_dead_letters{job="settle",status="open"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Dead letters await an operator.
          runbook: docs/observability.md#settledeadletters
      - alert: SettleCommandsFailing
        expr: >-
          sum by (job) (rate(settle_verdicts_total{job="settle",outcome="dead_lettered"}[5m]))
          / sum by (job) (rate(settle_verdicts_total{job="settle"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of commands fail, business rejections aside.
          runbook: docs/observability.md#settlecommandsfailing
      - alert: SettlePaused
        expr: >-
          max by (job) (settle_paused{job="settle"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The service has been paused for half an hour.
          runbook: docs/observability.md#settlepaused
      - alert: SettleReadModelNotLive
        expr: >-
          max by (job, name) (settle_subscription_building{job="settle"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A read model's new tables have not gone live for a quarter of an hour.
          runbook: docs/observability.md#settlereadmodelnotlive
      - alert: SettleSubscriptionBehind
        # Under load there is always some lag, which rises and falls. resets() counts the falls.
        expr: >-
          max by (job, name) (settle_subscription_behind_events{job="settle"} > 0 and resets(settle_subscription_behind_events{job="settle"}[10m]) == 0)
          unless max by (job, name) (settle_subscription_building{job="settle"}) == 1
          unless on (job) settle_paused{job="settle"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A read model or reaction is behind, and is not catching up.
          runbook: docs/observability.md#settlesubscriptionbehind
      - alert: SettleSubscriptionHeld
        expr: >-
          max by (job, name) (settle_subscription_held_oldest_seconds{job="settle"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An event has waited over five minutes for a reaction or read model that is failing. Run "consumer waiting".
          runbook: docs/observability.md#settlesubscriptionheld
      - alert: SettleNATSLostData
        expr: >-
          max by (job, stream) (settle_stream_loss_age_seconds{job="settle"}) < 3600
        labels: {severity: critical}
        annotations:
          summary: NATS has lost data, so producers must resend commands that got no verdict.
          runbook: docs/observability.md#settlenatslostdata
      - alert: SettlePruningFails
        expr: >-
          sum by (job) (increase(settle_retention_failures_total{job="settle"}[25m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Pruning has kept failing for an hour.
          runbook: docs/observability.md#settlepruningfails
