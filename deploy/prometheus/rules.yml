# The rules expect job="keylane" and an `environment` label on every target.
# docs/operations.md says what to do for each alert.
#
# Every worker and api node reports the same figures for an agent, so those take `max`.
# Verdicts and lag are shared out by partition, so those take `sum`.
groups:
  - name: keylane
    rules:
      - alert: KeylaneUncertainEffect
        expr: sum by (environment) (keylane_verdicts{verdict="uncertain_effect"}) > 0
        for: 2m # after a crash, most settle by themselves within two leases
        labels: { severity: critical }
        annotations:
          summary: "Runs with an effect that may or may not have happened: {{ $value }}"
          description: >-
            Follow each verdict's action. A failed run whose tool is idempotent or reconciles is
            safe to retry. Otherwise find out whether the effect happened, and do not retry.

      - alert: KeylaneFalseSuccess
        expr: sum by (environment) (keylane_verdicts{verdict="false_success"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "Runs that completed without their deliverable: {{ $value }}"

      - alert: KeylaneStuckRuns
        expr: sum by (environment) (keylane_verdicts{verdict="stuck"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Runs that make no progress: {{ $value }}"

      - alert: KeylaneUncertainRuns
        expr: sum by (environment) (keylane_verdicts{verdict="uncertain"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Runs whose evidence disagrees: {{ $value }}"

      - alert: KeylaneQuarantinedRuns
        expr: max by (environment, agent) (keylane_quarantined_runs) > 0
        labels: { severity: warning }
        annotations:
          summary: "Quarantined runs of {{ $labels.agent }}: {{ $value }}"

      - alert: KeylaneNoWorker
        expr: |
          max by (environment, agent) (
            keylane_queued_runs + keylane_slots_used + keylane_suspended_runs
          ) > 0
          and max by (environment, agent) (keylane_workers) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No worker is alive for {{ $labels.agent }}. Its open runs: {{ $value }}"

      # The metric leaves out what a debounce or a limit explains.
      - alert: KeylaneOldBacklog
        expr: max by (environment, agent) (keylane_oldest_wait_seconds) > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A run of {{ $labels.agent }} has waited {{ $value | humanizeDuration }} to start"

      - alert: KeylaneConsumerLag
        expr: sum by (environment, role, topic) (keylane_consumer_lag) > 10000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.role }} is {{ $value }} records behind on {{ $labels.topic }}"

      - alert: KeylaneTopicBlocked
        expr: max by (environment, topic) (keylane_topic_blocked) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.topic }} takes no records"

      # A counter appears with its first count, which `increase` alone would miss.
      - alert: KeylaneDeadLetters
        expr: |
          group by (environment, role) (
            increase(keylane_dead_letters_total[15m]) > 0
            or (keylane_dead_letters_total > 0 unless keylane_dead_letters_total offset 15m)
          )
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.role }} has set records aside as unusable"

      - alert: KeylaneLostRecords
        expr: |
          group by (environment, topic) (
            increase(keylane_lost_records_total[1h]) > 0
            or (keylane_lost_records_total > 0 unless keylane_lost_records_total offset 1h)
          )
        labels: { severity: critical }
        annotations:
          summary: "Records of {{ $labels.topic }} expired before they were read"

      - alert: KeylaneConnectorWarning
        expr: max by (environment, connector, kind) (keylane_connector_warnings) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The connector {{ $labels.connector }} has a warning of the kind {{ $labels.kind }}"

      - alert: KeylaneLongTransaction
        expr: max by (environment) (keylane_oldest_transaction_seconds) > 900
        labels: { severity: warning }
        annotations:
          summary: "A transaction has held back vacuum for {{ $value | humanizeDuration }}"

      # The average also catches a service that is ready for a moment after each reconnect.
      - alert: KeylaneRoleNotReady
        expr: |
          min by (environment, instance, role) (
            avg_over_time(keylane_ready[2m]) and keylane_ready
          ) < 0.75
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The {{ $labels.role }} role of {{ $labels.instance }} is not ready"

      - alert: KeylaneNodeDown
        expr: up{job="keylane"} == 0 or absent(up{job="keylane"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "A node does not answer, so the other alerts may be blind"

      # What more workers could execute: started runs, and queued ones that no limit holds back,
      # up to each agent's cap.
      - record: environment:keylane_demand:sum
        expr: |
          sum by (environment) (
            max by (environment, agent) (
              keylane_slots_used + clamp_min(
                keylane_queued_runs - sum without (cause) (keylane_limited_runs)
                or keylane_queued_runs, 0
              ) < keylane_slots or keylane_slots
            )
          )
