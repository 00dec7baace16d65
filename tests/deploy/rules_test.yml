rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 1m

tests:
  - name: verdicts are summed over the aggregators, and a passing doubt wakes nobody
    interval: 1m
    input_series:
      - series: keylane_verdicts{environment="e", instance="a", verdict="uncertain_effect"}
        values: 0 1 0 0 1+0x20
      - series: keylane_verdicts{environment="e", instance="b", verdict="uncertain_effect"}
        values: 0 0 0 0 2+0x20
      - series: keylane_verdicts{environment="e", instance="a", verdict="false_success"}
        values: 0 0 4+0x20
      - series: keylane_verdicts{environment="e", instance="a", verdict="stuck"}
        values: 0 5+0x20
      - series: keylane_verdicts{environment="e", instance="a", verdict="uncertain"}
        values: 0 6+0x20
      - series: keylane_verdicts{environment="e", instance="a", verdict="waiting"}
        values: 9+0x20
    alert_rule_test:
      - { eval_time: 1m, alertname: KeylaneUncertainEffect }
      - { eval_time: 1m, alertname: KeylaneFalseSuccess }
      - { eval_time: 2m, alertname: KeylaneStuckRuns }
      - { eval_time: 10m, alertname: KeylaneUncertainRuns }
      - eval_time: 6m
        alertname: KeylaneUncertainEffect
        exp_alerts:
          - exp_labels: { environment: e, severity: critical }
            exp_annotations:
              summary: "Runs with an effect that may or may not have happened: 3"
              description: >-
                Follow each verdict's action. A failed run whose tool is idempotent or reconciles is
                safe to retry. Otherwise find out whether the effect happened, and do not retry.
      - eval_time: 2m
        alertname: KeylaneFalseSuccess
        exp_alerts:
          - exp_labels: { environment: e, severity: critical }
            exp_annotations: { summary: "Runs that completed without their deliverable: 4" }
      - eval_time: 3m
        alertname: KeylaneStuckRuns
        exp_alerts:
          - exp_labels: { environment: e, severity: warning }
            exp_annotations: { summary: "Runs that make no progress: 5" }
      - eval_time: 11m
        alertname: KeylaneUncertainRuns
        exp_alerts:
          - exp_labels: { environment: e, severity: warning }
            exp_annotations: { summary: "Runs whose evidence disagrees: 6" }

  - name: an agent's figures count once, however many nodes report them
    interval: 1m
    input_series:
      - { series: 'keylane_quarantined_runs{environment="e", instance="a", agent="x"}', values: 0 2+0x30 }
      - { series: 'keylane_quarantined_runs{environment="e", instance="b", agent="x"}', values: 0 2+0x30 }
      - { series: 'keylane_oldest_wait_seconds{environment="e", instance="a", agent="x"}', values: 0+60x30 }
      - { series: 'keylane_oldest_wait_seconds{environment="e", instance="b", agent="x"}', values: 0+60x30 }
    alert_rule_test:
      - { eval_time: 0m, alertname: KeylaneQuarantinedRuns }
      - { eval_time: 20m, alertname: KeylaneOldBacklog }
      - eval_time: 1m
        alertname: KeylaneQuarantinedRuns
        exp_alerts:
          - exp_labels: { environment: e, agent: x, severity: warning }
            exp_annotations: { summary: "Quarantined runs of x: 2" }
      - eval_time: 21m
        alertname: KeylaneOldBacklog
        exp_alerts:
          - exp_labels: { environment: e, agent: x, severity: warning }
            exp_annotations: { summary: "A run of x has waited 21m 0s to start" }

  - name: an agent with work of any kind and no worker, but not a restart, and not an idle one
    interval: 1m
    input_series:
      - { series: 'keylane_workers{environment="e", agent="queued"}', values: 1 0+0x5 }
      - { series: 'keylane_queued_runs{environment="e", agent="queued"}', values: 7+0x6 }
      - { series: 'keylane_slots_used{environment="e", agent="queued"}', values: 0+0x6 }
      - { series: 'keylane_suspended_runs{environment="e", agent="queued"}', values: 0+0x6 }
      - { series: 'keylane_workers{environment="e", agent="started"}', values: 1 0+0x5 }
      - { series: 'keylane_queued_runs{environment="e", agent="started"}', values: 0+0x6 }
      - { series: 'keylane_slots_used{environment="e", agent="started"}', values: 1+0x6 }
      - { series: 'keylane_suspended_runs{environment="e", agent="started"}', values: 2+0x6 }
      - { series: 'keylane_workers{environment="e", agent="idle"}', values: 0+0x6 }
      - { series: 'keylane_queued_runs{environment="e", agent="idle"}', values: 0+0x6 }
      - { series: 'keylane_slots_used{environment="e", agent="idle"}', values: 0+0x6 }
      - { series: 'keylane_suspended_runs{environment="e", agent="idle"}', values: 0+0x6 }
      - { series: 'keylane_workers{environment="e", agent="restarted"}', values: 1 0 0 1+0x3 }
      - { series: 'keylane_queued_runs{environment="e", agent="restarted"}', values: 7+0x6 }
      - { series: 'keylane_slots_used{environment="e", agent="restarted"}', values: 1+0x6 }
      - { series: 'keylane_suspended_runs{environment="e", agent="restarted"}', values: 0+0x6 }
    alert_rule_test:
      - { eval_time: 2m, alertname: KeylaneNoWorker }
      - eval_time: 3m
        alertname: KeylaneNoWorker
        exp_alerts:
          - exp_labels: { environment: e, agent: queued, severity: critical }
            exp_annotations: { summary: "No worker is alive for queued. Its open runs: 7" }
          - exp_labels: { environment: e, agent: started, severity: critical }
            exp_annotations: { summary: "No worker is alive for started. Its open runs: 3" }

  - name: a role with one service that is stuck or keeps failing, but not one that starts
    interval: 30s
    input_series:
      - { series: 'keylane_ready{environment="e", instance="a", role="health", service="aggregator"}', values: 1 0+0x20 }
      - { series: 'keylane_ready{environment="e", instance="a", role="health", service="temporal"}', values: 1+0x21 }
      - { series: 'keylane_ready{environment="e", instance="b", role="health", service="aggregator"}', values: 0+0x4 1+0x16 }
      - { series: 'keylane_ready{environment="e", instance="b", role="api", service="intake"}', values: 1 0 0 1 0 1 0 0 1 0 1 0 0 1 0 }
      - { series: 'keylane_ready{environment="e", instance="gone", role="api", service="intake"}', values: 0+0x8 stale }
    alert_rule_test:
      - { eval_time: 5m, alertname: KeylaneRoleNotReady }
      - eval_time: 6m
        alertname: KeylaneRoleNotReady
        exp_alerts:
          - exp_labels: { environment: e, instance: a, role: health, severity: critical }
            exp_annotations: { summary: The health role of a is not ready }
          - exp_labels: { environment: e, instance: b, role: api, severity: critical }
            exp_annotations: { summary: The api role of b is not ready }

  - name: lag that lasts is reported, and a burst is not
    interval: 1m
    input_series:
      - { series: 'keylane_consumer_lag{environment="e", instance="a", role="router", topic="t"}', values: 6000+0x20 }
      - { series: 'keylane_consumer_lag{environment="e", instance="b", role="router", topic="t"}', values: 6000+0x20 }
      - { series: 'keylane_consumer_lag{environment="e", instance="a", role="intake", topic="u"}', values: 0+0x5 90000+0x9 }
    alert_rule_test:
      - eval_time: 10m
        alertname: KeylaneConsumerLag
        exp_alerts:
          - exp_labels: { environment: e, role: router, topic: t, severity: warning }
            exp_annotations: { summary: "The router is 12000 records behind on t" }

  - name: a topic that takes no records, unless it is brief
    interval: 1m
    input_series:
      - { series: 'keylane_topic_blocked{environment="e", role="outbox", topic="t"}', values: 0 1+0x4 }
      - { series: 'keylane_topic_blocked{environment="e", role="scheduler", topic="t"}', values: 0+0x5 }
      - { series: 'keylane_topic_blocked{environment="e", role="outbox", topic="u"}', values: 0 0 1 1 0 0 }
    alert_rule_test:
      - eval_time: 3m
        alertname: KeylaneTopicBlocked
        exp_alerts:
          - exp_labels: { environment: e, topic: t, severity: critical }
            exp_annotations: { summary: t takes no records }

  - name: a counter's first count is noticed, and so are later ones
    interval: 1m
    input_series:
      - { series: 'keylane_dead_letters_total{environment="e", role="router"}', values: _ _ 1+0x27 2+0x60 }
      - { series: 'keylane_lost_records_total{environment="e", topic="t"}', values: _ _ 7+0x90 }
    alert_rule_test:
      - { eval_time: 25m, alertname: KeylaneDeadLetters }
      - { eval_time: 70m, alertname: KeylaneLostRecords }
      - eval_time: 2m
        alertname: KeylaneDeadLetters
        exp_alerts: &dead
          - exp_labels: { environment: e, role: router, severity: warning }
            exp_annotations: { summary: The router has set records aside as unusable }
      - { eval_time: 31m, alertname: KeylaneDeadLetters, exp_alerts: *dead }
      - eval_time: 2m
        alertname: KeylaneLostRecords
        exp_alerts:
          - exp_labels: { environment: e, topic: t, severity: critical }
            exp_annotations: { summary: Records of t expired before they were read }

  - name: a connector's warning that lasts, once for all routers
    interval: 1m
    input_series:
      - { series: 'keylane_connector_warnings{environment="e", connector="c", kind="key", instance="a"}', values: 1x12 0 }
      - { series: 'keylane_connector_warnings{environment="e", connector="c", kind="key", instance="b"}', values: 1x12 0 }
    alert_rule_test:
      - { eval_time: 9m, alertname: KeylaneConnectorWarning }
      - { eval_time: 13m, alertname: KeylaneConnectorWarning }
      - eval_time: 11m
        alertname: KeylaneConnectorWarning
        exp_alerts:
          - exp_labels: { environment: e, connector: c, kind: key, severity: warning }
            exp_annotations: { summary: The connector c has a warning of the kind key }

  - name: a long transaction, by the node that has seen it longest
    interval: 1m
    input_series:
      - { series: 'keylane_oldest_transaction_seconds{environment="e", instance="a"}', values: 0+60x16 0 }
      - { series: 'keylane_oldest_transaction_seconds{environment="e", instance="b"}', values: 0+30x16 0 }
    alert_rule_test:
      - { eval_time: 15m, alertname: KeylaneLongTransaction }
      - eval_time: 16m
        alertname: KeylaneLongTransaction
        exp_alerts:
          - exp_labels: { environment: e, severity: warning }
            exp_annotations: { summary: "A transaction has held back vacuum for 16m 0s" }
      - { eval_time: 17m, alertname: KeylaneLongTransaction }

  - name: a node that is down, or none at all
    interval: 1m
    input_series:
      - { series: 'up{job="keylane", instance="a"}', values: 1 0+0x6 stale }
    alert_rule_test:
      - { eval_time: 5m, alertname: KeylaneNodeDown }
      - eval_time: 6m
        alertname: KeylaneNodeDown
        exp_alerts:
          - exp_labels: { job: keylane, instance: a, severity: critical }
            exp_annotations: &blind { summary: "A node does not answer, so the other alerts may be blind" }
      - eval_time: 14m
        alertname: KeylaneNodeDown
        exp_alerts:
          - { exp_labels: { job: keylane, severity: critical }, exp_annotations: *blind }

  - name: demand stops at each agent's cap
    interval: 1m
    input_series:
      - { series: 'keylane_slots{environment="e", agent="capped"}', values: "8" }
      - { series: 'keylane_slots_used{environment="e", agent="capped"}', values: "8" }
      - { series: 'keylane_queued_runs{environment="e", agent="capped"}', values: "5000" }
      - { series: 'keylane_slots{environment="e", agent="roomy"}', values: "9000" }
      - { series: 'keylane_slots_used{environment="e", agent="roomy"}', values: "1000" }
      - { series: 'keylane_queued_runs{environment="e", agent="roomy"}', values: "500" }
    promql_expr_test:
      - expr: environment:keylane_demand:sum
        eval_time: 0m
        exp_samples:
          - { labels: 'environment:keylane_demand:sum{environment="e"}', value: 1508 }

  - name: runs that a limit holds back are no demand
    interval: 1m
    input_series:
      - { series: 'keylane_slots{environment="e", agent="a"}', values: "100" }
      - { series: 'keylane_slots_used{environment="e", agent="a"}', values: "2" }
      - { series: 'keylane_queued_runs{environment="e", agent="a"}', values: "5000" }
      - { series: 'keylane_limited_runs{environment="e", agent="a", cause="debounce"}', values: "7" }
      - { series: 'keylane_limited_runs{environment="e", agent="a", cause="tenant_cap"}', values: "4990" }
    promql_expr_test:
      - expr: environment:keylane_demand:sum
        eval_time: 0m
        exp_samples:
          - { labels: 'environment:keylane_demand:sum{environment="e"}', value: 5 }
