# Run with: promtool test rules rules/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a wedge pages at high confidence, warns at low, and resolves when its series ends
    interval: 1m
    input_series:
      - series: poll_pipeline_verdict_info{namespace="ml", pod="a", status="transfer_wedged", reason="close-wait-unread", confidence="high"}
        values: 1 1 stale
      - series: poll_pipeline_verdict_info{namespace="ml", pod="b", status="transfer_wedged", reason="peer-silent", confidence="low"}
        values: 1 1 stale
      - series: poll_pipeline_verdict_info{namespace="ml", pod="c", status="running", reason="cpu-bound", confidence="high"}
        values: 1x3
    alert_rule_test:
      - alertname: PollPipelineTransferWedged
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml, pod: a, status: transfer_wedged, reason: close-wait-unread, confidence: high}
            exp_annotations:
              summary: A transfer in ml/a is wedged (close-wait-unread).
              runbook: docs/alerts.md#pollpipelinetransferwedged
          - exp_labels: {severity: warning, namespace: ml, pod: b, status: transfer_wedged, reason: peer-silent, confidence: low}
            exp_annotations:
              summary: A transfer in ml/b is wedged (peer-silent).
              runbook: docs/alerts.md#pollpipelinetransferwedged
      - {alertname: PollPipelineStalled, eval_time: 0m, exp_alerts: []}
      - {alertname: PollPipelineTransferWedged, eval_time: 2m, exp_alerts: []}

  - name: a stall pages at high confidence and warns at low, once however many agents report it
    interval: 1m
    input_series:
      - series: poll_pipeline_verdict_info{instance="old", namespace="ml", pod="a", status="stalled", reason="filesystem-wait", confidence="high"}
        values: "1"
      - series: poll_pipeline_verdict_info{instance="new", namespace="ml", pod="a", status="stalled", reason="filesystem-wait", confidence="high"}
        values: "1"
      - series: poll_pipeline_verdict_info{instance="new", namespace="ml", pod="b", status="stalled", reason="sleeping", confidence="low"}
        values: "1"
    alert_rule_test:
      - alertname: PollPipelineStalled
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml, pod: a, status: stalled, reason: filesystem-wait, confidence: high}
            exp_annotations:
              summary: ml/a has stalled (filesystem-wait).
              runbook: docs/alerts.md#pollpipelinestalled
          - exp_labels: {severity: warning, namespace: ml, pod: b, status: stalled, reason: sleeping, confidence: low}
            exp_annotations:
              summary: ml/b has stalled (sleeping).
              runbook: docs/alerts.md#pollpipelinestalled
      - {alertname: PollPipelineTransferWedged, eval_time: 0m, exp_alerts: []}

  - name: a death alerts from its first scrape, though the container runs again
    interval: 1m
    input_series:
      - series: poll_pipeline_last_death_timestamp_seconds{namespace="ml", pod="a", reason="oom-killed"}
        values: _ 50x9 stale
      - series: poll_pipeline_verdict_info{namespace="ml", pod="a", status="running", reason="logging"}
        values: _ 1x12
    alert_rule_test:
      - alertname: PollPipelineDied
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, reason: oom-killed}
            exp_annotations:
              summary: ml/a died (oom-killed).
              runbook: docs/alerts.md#pollpipelinedied
      - {alertname: PollPipelineDied, eval_time: 11m, exp_alerts: []}

  - name: a pod that never starts alerts, and a slow pull does not
    interval: 1m
    input_series:
      - series: poll_pipeline_verdict_info{namespace="ml", pod="never", status="unknown", reason="not-started"}
        values: 1x31
      - series: poll_pipeline_verdict_info{namespace="ml", pod="slow", status="unknown", reason="not-started"}
        values: 1x20 stale
    alert_rule_test:
      - {alertname: PollPipelineNeverStarted, eval_time: 20m, exp_alerts: []}
      - alertname: PollPipelineNeverStarted
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: never, status: unknown, reason: not-started}
            exp_annotations:
              summary: ml/never has not started for 30 minutes.
              runbook: docs/alerts.md#pollpipelineneverstarted

  - name: lasting blindness alerts, and a passing one does not
    interval: 1m
    input_series:
      - series: poll_pipeline_signal_blind{namespace="ml", pod="a", signal="gpu"}
        values: 1x16
      - series: poll_pipeline_signal_blind{namespace="ml", pod="b", signal="all"}
        values: 1x5 stale 1x9
    alert_rule_test:
      - alertname: PollPipelineProbeBlind
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, signal: gpu}
            exp_annotations:
              summary: "The watchdog can't read ml/a (signal: gpu)."
              runbook: docs/alerts.md#pollpipelineprobeblind

  - name: an agent that is down or stuck alerts while the others work
    interval: 1m
    input_series:
      - series: up{job="poll-pipeline", instance="down"}
        values: 0x12
      - series: up{job="poll-pipeline", instance="restarted"}
        values: 0x3 1x8
      - series: up{job="other", instance="stranger"}
        values: 0x12
      - series: poll_pipeline_last_tick_timestamp_seconds{instance="stuck"}
        values: 0x12
      - series: poll_pipeline_last_tick_timestamp_seconds{instance="well"}
        values: 0+60x12
    alert_rule_test:
      - alertname: PollPipelineAgentDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: poll-pipeline, instance: down}
            exp_annotations:
              summary: The agent at down does not answer.
              runbook: docs/alerts.md#pollpipelineagentdown
      - alertname: PollPipelineAgentStuck
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: stuck}
            exp_annotations:
              summary: The agent at stuck has stopped judging.
              runbook: docs/alerts.md#pollpipelineagentstuck

  - name: the watchdog's absence pages after ten minutes
    interval: 1m
    input_series:
      - series: poll_pipeline_agent_info{mode="node"}
        values: 1x14 stale
    alert_rule_test:
      - {alertname: PollPipelineAbsent, eval_time: 24m, exp_alerts: []}
      - alertname: PollPipelineAbsent
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No agent reports, so no stall would be noticed.
              runbook: docs/alerts.md#pollpipelineabsent
