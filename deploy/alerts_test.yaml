# For `promtool test rules`. Each case is healthy, or only briefly not, until
# minute 10. Its alert must be silent just before it is due, and then fire.
rule_files: [chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="settle",instance="a"}', values: 1x9 0x50}
      - {series: 'up{job="settle",instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: SettleDown, eval_time: 2m}
      - {alertname: SettleDown, eval_time: 12m}
      - alertname: SettleDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: settle, severity: critical}
            exp_annotations:
              summary: No consumer or relay can be scraped.
              runbook: docs/observability.md#settledown
  - interval: 1m
    input_series:
      - {series: 'settle_outage{job="settle",instance="a"}', values: 0 1 1 0x6 1x50}
      - {series: 'settle_outage{job="settle",instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: SettleOutage, eval_time: 2m}
      - {alertname: SettleOutage, eval_time: 12m}
      - alertname: SettleOutage
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: settle, severity: critical}
            exp_annotations:
              summary: A consumer cannot use PostgreSQL or NATS.
              runbook: docs/observability.md#settleoutage
  - interval: 1m
    input_series:
      - {series: 'settle_build_info{job="settle",instance="a"}', values: 1x60}
      - {series: 'settle_outage{job="settle",instance="a"}', values: 0x60}
      - {series: 'settle_build_info{job="settle",instance="b"}', values: 1x60}
      - {series: 'settle_relay_leader{job="settle",instance="b"}', values: 0x60}
      - {series: 'settle_build_info{job="settle",instance="c"}', values: _x10 1x50}
    alert_rule_test:
      - {alertname: SettleNotStarted, eval_time: 2m}
      - {alertname: SettleNotStarted, eval_time: 14m}
      - alertname: SettleNotStarted
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: settle, severity: critical, instance: c}
            exp_annotations:
              summary: A process is still waiting for a server.
              runbook: docs/observability.md#settlenotstarted
  - interval: 1m
    input_series:
      - {series: 'settle_leases_held{job="settle",instance="a",role="consumer"}', values: 17 11 17x7 11x50}
      - {series: 'settle_partitions{job="settle",instance="a"}', values: 17x60}
    alert_rule_test:
      - {alertname: SettlePartitionsUnserved, eval_time: 2m}
      - {alertname: SettlePartitionsUnserved, eval_time: 11m}
      - alertname: SettlePartitionsUnserved
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: settle, severity: critical}
            exp_annotations:
              summary: Some partitions have no consumer.
              runbook: docs/observability.md#settlepartitionsunserved
  - interval: 1m
    input_series:
      - {series: 'settle_leases_held{job="settle",instance="a",role="relay"}', values: 1 0 1x7 0x50}
      - {series: 'settle_leases_held{job="settle",instance="a",role="consumer"}', values: 17x60}
    alert_rule_test:
      - {alertname: SettleNoRelay, eval_time: 2m}
      - {alertname: SettleNoRelay, eval_time: 11m}
      - alertname: SettleNoRelay
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: settle, severity: critical}
            exp_annotations:
              summary: No relay is publishing the outbox.
              runbook: docs/observability.md#settlenorelay
  - interval: 1m
    input_series:
      - {series: 'settle_commands_oldest_age_seconds{job="settle",instance="a"}', values: 400x60}
      - {series: 'settle_paused{job="settle",instance="a"}', values: 1x9 0x50}
    alert_rule_test:
      - {alertname: SettleCommandsWaiting, eval_time: 2m}
      - {alertname: SettleCommandsWaiting, eval_time: 14m}
      - alertname: SettleCommandsWaiting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: settle, severity: warning}
            exp_annotations:
              summary: A command has waited over five minutes for its verdict. Run "consumer waiting".
              runbook: docs/observability.md#settlecommandswaiting
  - interval: 1m
    input_series:
      - {series: 'settle_outbox_oldest_age_seconds{job="settle",instance="a",kind="event"}', values: 100x9 130x50}
      - {series: 'settle_outbox_oldest_age_seconds{job="settle",instance="a",kind="message"}', values: 0x60}
    alert_rule_test:
      - {alertname: SettleOutboxStale, eval_time: 2m}
      - {alertname: SettleOutboxStale, eval_time: 12m}
      - alertname: SettleOutboxStale
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: settle, severity: critical, kind: event}
            exp_annotations:
              summary: Something has waited over two minutes in the outbox.
              runbook: docs/observability.md#settleoutboxstale
  - interval: 1m
    input_series:
      - {series: 'settle_outbox_set_aside{job="settle",instance="a"}', values: 0x9 1x50}
    alert_rule_test:
      - {alertname: SettleMessagesSetAside, eval_time: 2m}
      - {alertname: SettleMessagesSetAside, eval_time: 10m}
      - alertname: SettleMessagesSetAside
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: settle, severity: warning}
            exp_annotations:
              summary: A message can never be published, and holds up its key. Run "consumer outbox".
              runbook: docs/observability.md#settlemessagessetaside
  - interval: 1m
    input_series:
      - {series: 'settle_dead_letters{job="settle",instance="a",status="open"}', values: 0x9 3x50}
      - {series: 'settle_dead_letters{job="settle",instance="a",status="redriving"}', values: 5x60}
      - {series: 'settle_dead_letters{job="settle",instance="a",status="rejected"}', values: 7x60}
    alert_rule_test:
      - {alertname: SettleDeadLetters, eval_time: 2m}
      - {alertname: SettleDeadLetters, eval_time: 24m}
      - alertname: SettleDeadLetters
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: settle, severity: warning}
            exp_annotations:
              summary: Dead letters await an operator.
              runbook: docs/observability.md#settledeadletters
  - interval: 1m
    input_series:
      - {series: 'settle_verdicts_total{job="settle",instance="a",outcome="applied"}', values: 0+100x60}
      - {series: 'settle_verdicts_total{job="settle",instance="a",outcome="rejected"}', values: 0+100x60}
      - {series: 'settle_verdicts_total{job="settle",instance="a",outcome="dead_lettered"}', values: 0+1x9 100+100x50}
    alert_rule_test:
      - {alertname: SettleCommandsFailing, eval_time: 2m}
      - {alertname: SettleCommandsFailing, eval_time: 14m}
      - alertname: SettleCommandsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: settle, severity: critical}
            exp_annotations:
              summary: Over 5% of commands fail, business rejections aside.
              runbook: docs/observability.md#settlecommandsfailing
  - interval: 1m
    input_series:
      - {series: 'settle_paused{job="settle",instance="a"}', values: 0x9 1x50}
    alert_rule_test:
      - {alertname: SettlePaused, eval_time: 2m}
      - {alertname: SettlePaused, eval_time: 39m}
      - alertname: SettlePaused
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: settle, severity: warning}
            exp_annotations:
              summary: The service has been paused for half an hour.
              runbook: docs/observability.md#settlepaused
  - interval: 1m
    input_series:
      - {series: 'settle_subscription_building{job="settle",instance="a",name="sales"}', values: 0 1 1 0x6 1x50}
      - {series: 'settle_subscription_building{job="settle",instance="a",name="orders"}', values: 0x60}
    alert_rule_test:
      - {alertname: SettleReadModelNotLive, eval_time: 2m}
      - {alertname: SettleReadModelNotLive, eval_time: 24m}
      - alertname: SettleReadModelNotLive
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: settle, severity: warning, name: sales}
            exp_annotations:
              summary: A read model's new tables have not gone live for a quarter of an hour.
              runbook: docs/observability.md#settlereadmodelnotlive
  - interval: 1m
    input_series:
      - {series: 'settle_subscription_behind_events{job="settle",instance="a",name="stuck"}', values: 0x9 3x50}
      - {series: 'settle_subscription_behind_events{job="settle",instance="a",name="busy"}', values: 5+9x6 5+9x6 5+9x6 5+9x6}
      - {series: 'settle_subscription_behind_events{job="settle",instance="a",name="new"}', values: 9000-10x60}
      - {series: 'settle_subscription_behind_events{job="settle",instance="a",name="building"}', values: 7x60}
      - {series: 'settle_subscription_building{job="settle",instance="a",name="building"}', values: 1x60}
      - {series: 'settle_paused{job="settle",instance="a"}', values: 0x60}
    alert_rule_test:
      - {alertname: SettleSubscriptionBehind, eval_time: 2m}
      - {alertname: SettleSubscriptionBehind, eval_time: 19m}
      - alertname: SettleSubscriptionBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: settle, severity: warning, name: stuck}
            exp_annotations:
              summary: A read model or reaction is behind, and is not catching up.
              runbook: docs/observability.md#settlesubscriptionbehind
  - interval: 1m
    input_series:
      - {series: 'settle_retention_failures_total{job="settle",instance="a"}', values: 0x9 1x9 2x9 3x9 4x9 5x9 6x9 7x9}
    alert_rule_test:
      - {alertname: SettlePruningFails, eval_time: 2m}
      - {alertname: SettlePruningFails, eval_time: 69m}
      - alertname: SettlePruningFails
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: settle, severity: warning}
            exp_annotations:
              summary: Pruning has kept failing for an hour.
              runbook: docs/observability.md#settlepruningfails
  - interval: 1m
    input_series:
      - {series: 'settle_subscription_held_oldest_seconds{job="settle",instance="a",name="cashier"}', values: 100x9 400x50}
      - {series: 'settle_subscription_held_oldest_seconds{job="settle",instance="a",name="mailer"}', values: 0x60}
    alert_rule_test:
      - {alertname: SettleSubscriptionHeld, eval_time: 2m}
      - {alertname: SettleSubscriptionHeld, eval_time: 14m}
      - alertname: SettleSubscriptionHeld
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: settle, severity: warning, name: cashier}
            exp_annotations:
              summary: An event has waited over five minutes for a reaction or read model that is failing. Run "consumer waiting".
              runbook: docs/observability.md#settlesubscriptionheld
  - interval: 1m
    input_series:
      - {series: 'settle_stream_loss_age_seconds{job="settle",instance="a",stream="SETTLE_COMMANDS"}', values: +Inf+0x9 0+60x70}
    alert_rule_test:
      - {alertname: SettleNATSLostData, eval_time: 9m}
      - alertname: SettleNATSLostData
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: settle, severity: critical, stream: SETTLE_COMMANDS}
            exp_annotations:
              summary: NATS has lost data, so producers must resend commands that got no verdict.
              runbook: docs/observability.md#settlenatslostdata
      - {alertname: SettleNATSLostData, eval_time: 70m}
