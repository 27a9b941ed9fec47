# Scrape with honor_labels, under the job name poll-pipeline. docs/alerts.md has a runbook for each alert.
#
# The alerts on verdicts have no `for`, because a verdict has already waited out a whole window.
# They drop `instance`, so that an agent that comes back at another address continues the same alert.
groups:
  - name: poll-pipeline-workloads
    rules:
      # A failed scrape or an agent's restart must not resolve a page and send it again. So a pod that has
      # no series at all keeps its last verdict for two minutes.
      - record: pod:poll_pipeline_verdict:held
        expr: |
          max without (instance) (poll_pipeline_verdict_info)
          or (pod:poll_pipeline_verdict:held
            unless on (namespace, pod) poll_pipeline_verdict_info
            and on (namespace, pod) count_over_time(poll_pipeline_verdict_info[2m]))
      # The controller names a gang's members while they are still well, so none of them alerts first.
      # Its word lasts for two minutes, which bridges a takeover. After that the members alert for themselves.
      - record: pod:poll_pipeline_gang_member:recent
        expr: max by (namespace, pod, gang) (last_over_time(poll_pipeline_gang_member_info[2m]))
      - record: gang:poll_pipeline_gang_verdict:latest
        expr: |
          topk by (namespace, gang) (1,
            max by (namespace, gang, status, reason, confidence, culprit)
              (last_over_time(poll_pipeline_gang_verdict_timestamp_seconds[2m])))
      # A rank can die before the controller has been scraped, so a new one is left to it on trust.
      - record: pod:poll_pipeline_left_to_gang:group
        expr: |
          group by (namespace, pod) (
            pod:poll_pipeline_gang_member:recent
            or (time() - poll_pipeline_gang_joined_timestamp_seconds < 120
              and on () poll_pipeline_controller_leader == 1))
      # From the agents' series, which keep a death that a quick restart hides from the controller.
      - record: pod:poll_pipeline_gang_death:timestamp
        expr: |
          pod:poll_pipeline_gang_member:recent
          * on (namespace, pod) group_left () max by (namespace, pod) (poll_pipeline_last_death_timestamp_seconds)

      # The culprit is no label, because a change of mind would then make a second alert.
      - alert: PollPipelineGangFailed
        expr: group by (namespace, gang) (gang:poll_pipeline_gang_verdict:latest{status=~"stalled|transfer_wedged", confidence="high"})
        labels:
          severity: critical
        annotations: &gang
          summary: >-
            The gang {{ $labels.namespace }}/{{ $labels.gang }} has failed.
            {{- $gang := printf "namespace=%q, gang=%q" $labels.namespace $labels.gang }}
            {{ with printf "gang:poll_pipeline_gang_verdict:latest{%s, status!='running'}" $gang | query -}}
            It is {{ first . | label "status" }} ({{ first . | label "reason" }}), and
            {{ with first . | label "culprit" }}the culprit is {{ . }}{{ else }}no rank stands out{{ end }}.
            {{- else }}{{ with printf "bottomk(1, pod:poll_pipeline_gang_death:timestamp{%s})" $gang | query -}}
            It runs again; {{ first . | label "pod" }} died first.
            {{- end }}{{ end }}
          runbook: docs/alerts.md#pollpipelinegangfailed
      # The wait lets the culprit's own verdict arrive, which may make it the page above.
      - alert: PollPipelineGangFailed
        expr: |
          group by (namespace, gang) (
            gang:poll_pipeline_gang_verdict:latest{status=~"stalled|transfer_wedged|dead"}
            or pod:poll_pipeline_gang_death:timestamp)
          unless on (namespace, gang)
            gang:poll_pipeline_gang_verdict:latest{status=~"stalled|transfer_wedged", confidence="high"}
        for: 1m
        labels:
          severity: warning
        annotations: *gang

      - alert: PollPipelineTransferWedged
        expr: |
          pod:poll_pipeline_verdict:held{status="transfer_wedged", confidence="high"}
          unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group
        labels:
          severity: critical
        annotations: &wedged
          summary: "A transfer in {{ $labels.namespace }}/{{ $labels.pod }} is wedged ({{ $labels.reason }})."
          runbook: docs/alerts.md#pollpipelinetransferwedged
      - alert: PollPipelineTransferWedged
        expr: |
          pod:poll_pipeline_verdict:held{status="transfer_wedged", confidence="low"}
          unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group
        labels:
          severity: warning
        annotations: *wedged

      - alert: PollPipelineStalled
        expr: |
          pod:poll_pipeline_verdict:held{status="stalled", confidence="high"}
          unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group
        labels:
          severity: critical
        annotations: &stalled
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has stalled ({{ $labels.reason }})."
          runbook: docs/alerts.md#pollpipelinestalled
      - alert: PollPipelineStalled
        expr: |
          pod:poll_pipeline_verdict:held{status="stalled", confidence="low"}
          unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group
        labels:
          severity: warning
        annotations: *stalled

      # Not the verdict, which a restart replaces, nor a counter, whose first value has no increase.
      - alert: PollPipelineDied
        expr: |
          max without (instance) (last_over_time(poll_pipeline_last_death_timestamp_seconds[2m]))
          unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} died ({{ $labels.reason }})."
          runbook: docs/alerts.md#pollpipelinedied

      # A training image can take a quarter of an hour to pull.
      - alert: PollPipelineNeverStarted
        expr: |
          max without (instance, confidence) (poll_pipeline_verdict_info{reason="not-started"})
          or on (namespace, pod) max by (namespace, pod) (poll_pipeline_pod_unscheduled)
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

      - alert: PollPipelineOomRisk
        expr: max without (instance) (poll_pipeline_advisory{advisory="oom-risk"})
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is on course to run out of memory."
          runbook: docs/alerts.md#pollpipelineoomrisk

      - alert: PollPipelineChildOomKilled
        expr: max without (instance) (poll_pipeline_advisory{advisory="child-oom-killed"})
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has lost a process to the OOM killer."
          runbook: docs/alerts.md#pollpipelinechildoomkilled

      - alert: PollPipelineStraggler
        expr: max without (instance) (poll_pipeline_advisory{advisory="straggler"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds its gang back."
          runbook: docs/alerts.md#pollpipelinestraggler

      - alert: PollPipelineGpuIdle
        expr: max without (instance) (poll_pipeline_advisory{advisory="gpu-idle"})
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds GPUs that it does not use."
          runbook: docs/alerts.md#pollpipelinegpuidle

      - alert: PollPipelineCpuStarved
        expr: max without (instance) (poll_pipeline_advisory{advisory="cpu-starved"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is starved of CPU."
          runbook: docs/alerts.md#pollpipelinecpustarved

      # Every rank spins, so a gang gets one alert.
      - alert: PollPipelineCollectiveSpin
        expr: |
          group by (namespace, gang) (
            pod:poll_pipeline_gang_member:recent and on (namespace, pod) poll_pipeline_advisory{advisory="collective-spin"})
          or group by (namespace, pod) (
            poll_pipeline_advisory{advisory="collective-spin"} unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group)
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.gang }}{{ $labels.pod }} seems to spin in a hung collective."
          runbook: docs/alerts.md#pollpipelinecollectivespin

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

  # Leave this group out if you run no controller.
  - name: poll-pipeline-controller
    rules:
      - alert: PollPipelineAgentLost
        expr: max by (lease) (poll_pipeline_agent_lost_pods)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent with the Lease {{ $labels.lease }} is lost, and nothing watches its pods."
          runbook: docs/alerts.md#pollpipelineagentlost

      - alert: PollPipelineAgentUnreachable
        expr: max by (lease) (poll_pipeline_agent_unreachable_pods)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The controller can't reach the agent with the Lease {{ $labels.lease }}."
          runbook: docs/alerts.md#pollpipelineagentunreachable

      # The wait rides out a moment in which the state could not be stored.
      - alert: PollPipelineRecoveryNeedsPerson
        expr: max by (namespace, owner, reason) (poll_pipeline_recovery_needs_person)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Recovery needs a person ({{ $labels.reason }}){{ with $labels.owner }} for {{ $labels.namespace }}/{{ . }}{{ end }}."
          runbook: docs/alerts.md#pollpipelinerecoveryneedsperson

      - alert: PollPipelineControllerAbsent
        expr: absent(poll_pipeline_controller_leader == 1)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No controller leads, so no gang is judged."
          runbook: docs/alerts.md#pollpipelinecontrollerabsent
