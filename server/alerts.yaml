# Prometheus alert rules. docs/operate.md says what to do about each.
groups:
  - name: dipmark
    rules:
      # This also fires when the plugin's metrics are missing. If you run other vLLM servers that
      # should not mark, leave them out with a selector on vLLM's metric. A detector's scoring requests
      # generate one token each, which does not count.
      - alert: DipmarkNothingMarked
        expr: |
          sum by (job, instance) (increase(vllm:generation_tokens_total[15m]))
          - (
            sum by (job, instance) (increase(dipmark_requests_total{outcome="scoring"}[15m]))
            or 0 * sum by (job, instance) (vllm:generation_tokens_total)
          ) > 1000
          unless sum by (job, instance) (increase(dipmark_tokens_total{outcome="marked"}[15m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} generates text and marks none of it."

      # The green count is less than three standard deviations above chance, over a few thousand tokens or more.
      - alert: DipmarkGreenAtChance
        expr: |
          (
            sum by (job, instance) (increase(dipmark_green_total[30m]))
            - sum by (job, instance) (increase(dipmark_expected_green_total[30m]))
          ) / sqrt((sum by (job, instance) (increase(dipmark_expected_green_total[30m])) > 50000) / 2) < 3
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The marked replies of {{ $labels.instance }} hold no more green than chance gives."

      - alert: DipmarkWeakEvidence
        expr: |
          sum by (job) (increase(dipmark_reply_evidence_bucket{le=~"4|4\\.0"}[1h]))
          / (sum by (job) (increase(dipmark_reply_evidence_count[1h])) > 100) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of marked replies are too weak to detect."

      - alert: DipmarkManyUnmarked
        expr: |
          sum by (job, outcome) (increase(dipmark_requests_total{outcome=~"opted_out|unmarkable|below_floor", traffic!="probe"}[1h]))
          / on (job) group_left ()
          (sum by (job) (increase(dipmark_requests_total{outcome!="scoring", traffic!="probe"}[1h])) > 100)
          > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests go unmarked, as {{ $labels.outcome }}."

      # The first refusal creates the series, which increase() does not see, so a new series fires too.
      - alert: DipmarkNoKey
        expr: |
          sum by (job, tenant) (
            increase(dipmark_requests_refused_total{reason="no_key"}[30m]) > 0
            or (
              dipmark_requests_refused_total{reason="no_key"}
              unless dipmark_requests_refused_total{reason="no_key"} offset 30m
            )
          )
        labels: {severity: critical}
        annotations:
          summary: 'Requests of {{ or $labels.tenant "the operator" }} are refused, as no key is active for them.'

      - alert: DipmarkAuditRecordsLost
        expr: sum by (job, instance) (increase(dipmark_audit_lost_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves replies that its audit log does not record."

      - alert: DipmarkConfigBroken
        expr: max by (job, instance) (dipmark_config_broken) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use the key config, and keeps the last good one."

      - alert: DipmarkKeysPending
        expr: max by (job, instance) (dipmark_keys_pending) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An engine behind {{ $labels.instance }} lacks a key of the config."

      # These two need kube-state-metrics. Any failed run fires, since a bad replica fails only some runs.
      - alert: DipmarkCanaryFailed
        expr: |
          kube_job_failed{job_name=~"dipmark-check-.*", condition="true"} == 1
          and on (namespace, job_name) time() - kube_job_created < 3600
        labels: {severity: critical}
        annotations:
          summary: "`dipmark check` failed. See `kubectl logs job/{{ $labels.job_name }}`."

      - alert: DipmarkCanarySilent
        expr: |
          time() - max by (namespace) (
            {__name__=~"kube_cronjob_created|kube_cronjob_status_last_successful_time", cronjob="dipmark-check"}
          ) > 3600
        labels: {severity: warning}
        annotations:
          summary: "`dipmark check` has not passed for an hour."
