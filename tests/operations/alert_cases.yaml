# For `promtool test rules`. Each alert meets a server that must raise it and others that must not.
rule_files: [../../server/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'vllm:generation_tokens_total{job="j",instance="healthy"}', values: 0+1000x60}
      - {series: 'dipmark_tokens_total{job="j",instance="healthy",outcome="marked"}', values: 0+900x60}
      - {series: 'vllm:generation_tokens_total{job="j",instance="idle"}', values: 5000+0x60}
      - {series: 'vllm:generation_tokens_total{job="j",instance="scoring"}', values: 0+1000x60}
      - {series: 'dipmark_requests_total{job="j",instance="scoring",outcome="scoring"}', values: 0+1000x60}
      - {series: 'vllm:generation_tokens_total{job="j",instance="no-plugin"}', values: 0+1000x60}
      - {series: 'vllm:generation_tokens_total{job="j",instance="stuck"}', values: 0+1000x60}
      - {series: 'dipmark_tokens_total{job="j",instance="stuck",outcome="marked"}', values: 900+0x60}
      - {series: 'dipmark_tokens_total{job="j",instance="stuck",outcome="skipped"}', values: 0+900x60}
    alert_rule_test:
      - {alertname: DipmarkNothingMarked, eval_time: 5m, exp_alerts: []}
      - alertname: DipmarkNothingMarked
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: j, instance: no-plugin, severity: critical}
            exp_annotations: {summary: no-plugin generates text and marks none of it.}
          - exp_labels: {job: j, instance: stuck, severity: critical}
            exp_annotations: {summary: stuck generates text and marks none of it.}

  - interval: 1m
    input_series:
      - {series: 'dipmark_green_total{job="j",instance="low-entropy"}', values: 0+2040x60}
      - {series: 'dipmark_expected_green_total{job="j",instance="low-entropy"}', values: 0+2000x60}
      - {series: 'dipmark_green_total{job="j",instance="quiet"}', values: 0+16x60}
      - {series: 'dipmark_expected_green_total{job="j",instance="quiet"}', values: 0+16x60}
      - {series: 'dipmark_green_total{job="j",instance="broken"}', values: 0+16010x60}
      - {series: 'dipmark_expected_green_total{job="j",instance="broken"}', values: 0+16000x60}
    alert_rule_test:
      - alertname: DipmarkGreenAtChance
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: j, instance: broken, severity: critical}
            exp_annotations: {summary: The marked replies of broken hold no more green than chance gives.}

  - interval: 1m
    input_series:
      - {series: 'dipmark_reply_evidence_bucket{job="strong",le="4.0"}', values: 0+2x120}
      - {series: 'dipmark_reply_evidence_bucket{job="strong",le="64.0"}', values: 0+10x120}
      - {series: 'dipmark_reply_evidence_count{job="strong"}', values: 0+10x120}
      - {series: 'dipmark_reply_evidence_bucket{job="weak",le="4.0"}', values: 0+8x120}
      - {series: 'dipmark_reply_evidence_count{job="weak"}', values: 0+10x120}
      - {series: 'dipmark_reply_evidence_bucket{job="quiet",le="4.0"}', values: 0+1x120}
      - {series: 'dipmark_reply_evidence_count{job="quiet"}', values: 0+1x120}
      - {series: 'dipmark_requests_total{job="j",outcome="marked"}', values: 0+70x120}
      - {series: 'dipmark_requests_total{job="j",outcome="scoring"}', values: 0+900x120}
      - {series: 'dipmark_requests_total{job="j",outcome="opted_out"}', values: 0+5x120}
      - {series: 'dipmark_requests_total{job="j",outcome="unmarkable"}', values: 0+25x120}
      - {series: 'dipmark_requests_total{job="j",outcome="opted_out",traffic="probe"}', values: 0+50x120}
    alert_rule_test:
      - alertname: DipmarkWeakEvidence
        eval_time: 90m
        exp_alerts:
          - exp_labels: {job: weak, severity: warning}
            exp_annotations: {summary: 80% of marked replies are too weak to detect.}
      - alertname: DipmarkManyUnmarked
        eval_time: 90m
        exp_alerts:
          - exp_labels: {job: j, outcome: unmarkable, severity: warning}
            exp_annotations: {summary: "25% of requests go unmarked, as unmarkable."}

  - interval: 1m
    input_series:
      - {series: 'kube_job_failed{namespace="n",job_name="dipmark-check-1",condition="true"}', values: 1+0x120}
      - {series: 'kube_job_created{namespace="n",job_name="dipmark-check-1"}', values: 0+0x120}
      - {series: 'kube_cronjob_created{namespace="passing",cronjob="dipmark-check"}', values: 0+0x120}
      - series: 'kube_cronjob_status_last_successful_time{namespace="passing",cronjob="dipmark-check"}'
        values: 0+60x120
      - {series: 'kube_cronjob_created{namespace="never",cronjob="dipmark-check"}', values: 0+0x120}
    alert_rule_test:
      - alertname: DipmarkCanaryFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {namespace: "n", job_name: dipmark-check-1, condition: "true", severity: critical}
            exp_annotations: {summary: "`dipmark check` failed. See `kubectl logs job/dipmark-check-1`."}
      - {alertname: DipmarkCanaryFailed, eval_time: 90m, exp_alerts: []}
      - alertname: DipmarkCanarySilent
        eval_time: 90m
        exp_alerts:
          - exp_labels: {namespace: never, severity: warning}
            exp_annotations: {summary: "`dipmark check` has not passed for an hour."}

  - interval: 1m
    input_series:
      - {series: 'dipmark_audit_lost_total{job="j",instance="full"}', values: 0+5x20}
      - {series: 'dipmark_audit_lost_total{job="j",instance="mended"}', values: 7+0x20}
      - {series: 'dipmark_config_broken{job="j",instance="broken"}', values: 1+0x20}
      - {series: 'dipmark_config_broken{job="j",instance="half-written"}', values: 0+0x13 1 0+0x6}
      - {series: 'dipmark_keys_pending{job="j",instance="stale"}', values: 1+0x20}
      - {series: 'dipmark_keys_pending{job="j",instance="rolling"}', values: 0+0x13 1 1 0+0x5}
    alert_rule_test:
      - alertname: DipmarkAuditRecordsLost
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, instance: full, severity: critical}
            exp_annotations: {summary: full serves replies that its audit log does not record.}
      - alertname: DipmarkConfigBroken
        eval_time: 14m
        exp_alerts:
          - exp_labels: {job: j, instance: broken, severity: critical}
            exp_annotations: {summary: "broken cannot use the key config, and keeps the last good one."}
      - alertname: DipmarkKeysPending
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, instance: stale, severity: warning}
            exp_annotations: {summary: An engine behind stale lacks a key of the config.}

  - interval: 1m
    input_series:
      - {series: 'dipmark_requests_refused_total{job="j",reason="no_key",tenant="busy"}', values: 0+5x60}
      - {series: 'dipmark_requests_refused_total{job="j",reason="no_key"}', values: _x50 1+0x10}
      - {series: 'dipmark_requests_refused_total{job="j",reason="no_key",tenant="mended"}', values: 7+0x60}
      - {series: 'dipmark_requests_refused_total{job="j",reason="opt_out",tenant="strict"}', values: 0+5x60}
    alert_rule_test:
      - alertname: DipmarkNoKey
        eval_time: 55m
        exp_alerts:
          - exp_labels: {job: j, tenant: busy, severity: critical}
            exp_annotations: {summary: "Requests of busy are refused, as no key is active for them."}
          - exp_labels: {job: j, severity: critical}
            exp_annotations: {summary: "Requests of the operator are refused, as no key is active for them."}
