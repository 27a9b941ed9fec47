# Scrape with honor_labels, under the job name poll-pipeline. docs/alerts.md has a runbook for each alert.
#
# The alerts on verdicts have no `for`, because a verdict has already waited out a whole window.
# They drop `instance`, so that an agent that comes back at another address continues the same alert.
groups:
  - name: poll-pipeline-workloads
    rules:
      - alert: PollPipelineTransferWedged
        expr: max without (instance) (poll_pipeline_verdict_info{status="transfer_wedged", confidence="high"})
        labels:
          severity: critical
        annotations: &wedged
          summary: "A transfer in {{ $labels.namespace }}/{{ $labels.pod }} is wedged ({{ $labels.reason }})."
          runbook: docs/alerts.md#pollpipelinetransferwedged
      - alert: PollPipelineTransferWedged
        expr: max without (instance) (poll_pipeline_verdict_info{status="transfer_wedged", confidence="low"})
        labels:
          severity: warning
        annotations: *wedged

      - alert: PollPipelineStalled
        expr: max without (instance) (poll_pipeline_verdict_info{status="stalled", confidence="high"})
        labels:
          severity: critical
        annotations: &stalled
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has stalled ({{ $labels.reason }})."
          runbook: docs/alerts.md#pollpipelinestalled
      - alert: PollPipelineStalled
        expr: max without (instance) (poll_pipeline_verdict_info{status="stalled", confidence="low"})
        labels:
          severity: warning
        annotations: *stalled

      # Not the verdict, which a restart replaces, nor a counter, whose first value has no increase.
      - alert: PollPipelineDied
        expr: max without (instance) (poll_pipeline_last_death_timestamp_seconds)
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} died ({{ $labels.reason }})."
          runbook: docs/alerts.md#pollpipelinedied

      # A training image can take a quarter of an hour to pull.
      - alert: PollPipelineNeverStarted
        expr: max without (instance, confidence) (poll_pipeline_verdict_info{reason="not-started"})
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has not started for 30 minutes."
          runbook: docs/alerts.md#pollpipelineneverstarted

      - alert: PollPipelineProbeBlind
        expr: max without (instance) (poll_pipeline_signal_blind)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The watchdog can't read {{ $labels.namespace }}/{{ $labels.pod }} (signal: {{ $labels.signal }})."
          runbook: docs/alerts.md#pollpipelineprobeblind

  - name: poll-pipeline-agents
    rules:
      - alert: PollPipelineAgentDown
        expr: up{job="poll-pipeline"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer."
          runbook: docs/alerts.md#pollpipelineagentdown

      - alert: PollPipelineAgentStuck
        expr: time() - poll_pipeline_last_tick_timestamp_seconds > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent at {{ $labels.instance }} has stopped judging."
          runbook: docs/alerts.md#pollpipelineagentstuck

  # Leave this group out if you run only sidecars, which come and go with their jobs.
  - name: poll-pipeline-presence
    rules:
      - alert: PollPipelineAbsent
        expr: absent(poll_pipeline_agent_info)
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: No agent reports, so no stall would be noticed.
          runbook: docs/alerts.md#pollpipelineabsent
