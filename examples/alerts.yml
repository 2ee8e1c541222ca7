# Prometheus alerts for Wakeline. Name this file in rule_files, and call the scrape job "wakeline".
# The thresholds are only a start. For any of these, `wakeline status` says who, and what to do.
groups:
  - name: wakeline
    rules:
      - alert: WakelineNodeDown
        expr: up{job="wakeline"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: WakelineNotOnePrimary
        expr: sum by (system_id) (wakeline_node_info * on (job, instance) wakeline_primary) != 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Cluster {{ $labels.system_id }} has {{ $value }} primaries"

      - alert: WakelineReleaseHeldBack
        expr: wakeline_held_back{what="release"} > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Consumers of {{ $labels.instance }}, and perhaps its commits, wait for a standby"

      - alert: WakelineSlotInvalid
        expr: wakeline_slot_invalid == 1
        labels: { severity: critical }
        annotations:
          summary: "Slot {{ $labels.slot }} on {{ $labels.instance }} is invalid"

      - alert: WakelineDiskFilling
        expr: predict_linear(wakeline_log_disk_free_bytes[1h], 4 * 3600) < 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The log's disk on {{ $labels.instance }} will be full within four hours"

      - alert: WakelineStandbyNotStreaming
        expr: wakeline_upstream_streaming == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not streaming from its upstream"

      - alert: WakelineStandbyBehind
        expr: wakeline_standby_lag_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Standby {{ $labels.address }} is {{ $value | humanizeDuration }} behind"

      # Every node has a copy of a failover slot, so only the primary's counts.
      - alert: WakelineConsumerBehind
        expr: >-
          wakeline_slot_lag_seconds{kind="local"} > 600
          or (wakeline_slot_lag_seconds{kind="failover"} > 600 and on (job, instance) wakeline_primary == 1)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The consumer of slot {{ $labels.slot }} is {{ $value | humanizeDuration }} behind"

      - alert: WakelineCleanUpHeldBack
        expr: wakeline_held_back{what=~"log|clean_up"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Something on {{ $labels.instance }} holds back {{ $labels.what }}"

      - alert: WakelineArchivingFails
        expr: increase(wakeline_archive_failures_total[10m]) > 0 and increase(wakeline_archived_files_total[10m]) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "archive_command keeps failing on {{ $labels.instance }}"

      - alert: WakelineSubscriptionDown
        expr: wakeline_subscription_streaming == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Subscription {{ $labels.subscription }} on {{ $labels.instance }} is not streaming"
