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
      # A job that breaks its owner's rules is stalled without being quiet.
      - record: pod:poll_pipeline_stalled:seconds
        expr: |
          round(max by (namespace, pod) (
            label_replace(last_over_time(poll_pipeline_quiet_seconds[2m]), "measure", "quiet", "", "")
            or time() - last_over_time(poll_pipeline_status_since_timestamp_seconds[2m])))
          and on (namespace, pod) pod:poll_pipeline_verdict:held{status=~"stalled|transfer_wedged"}
      - record: pod:poll_pipeline_gpus:recent
        expr: max by (namespace, pod) (last_over_time(poll_pipeline_workload_gpus[2m]))
      - record: gang:poll_pipeline_gpus:sum
        expr: |
          sum by (namespace, gang) (
            pod:poll_pipeline_gang_member:recent * on (namespace, pod) group_left () pod:poll_pipeline_gpus:recent)
      - record: gang:poll_pipeline_stalled:seconds
        expr: |
          min by (namespace, gang) (
            pod:poll_pipeline_gang_member:recent * on (namespace, pod) group_left () pod:poll_pipeline_stalled:seconds)
      # The advisories on a job's steps. Every rank may raise them, so a gang gets one series for each.
      # Two minutes bridge a failed scrape or an agent's restart.
      - record: pod:poll_pipeline_step_advisory:recent
        expr: |
          group by (namespace, pod, advisory) (
            last_over_time(poll_pipeline_advisory{advisory=~"slowdown|loss-nan|step-overdue"}[2m]))
      # Windows differ from pod to pod, so no `for` can measure one.
      - record: pod:poll_pipeline_step_overdue_since:timestamp
        expr: |
          (pod:poll_pipeline_step_overdue_since:timestamp and pod:poll_pipeline_step_advisory:recent)
          or time() * pod:poll_pipeline_step_advisory:recent{advisory="step-overdue"}
      - record: pod:poll_pipeline_step_advisory:due
        expr: |
          pod:poll_pipeline_step_advisory:recent{advisory!="step-overdue"}
          or time() - pod:poll_pipeline_step_overdue_since:timestamp
            >= on (namespace, pod) group_left () max by (namespace, pod) (last_over_time(poll_pipeline_window_seconds[2m]))
      - record: workload:poll_pipeline_step_advisory:due
        expr: |
          group by (namespace, gang, advisory) (
            pod:poll_pipeline_step_advisory:due
            * on (namespace, pod) group_left (gang) topk by (namespace, pod) (1, pod:poll_pipeline_gang_member:recent))
          or group by (namespace, pod, advisory) (
            pod:poll_pipeline_step_advisory:due unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group)
      - record: pod:poll_pipeline_restart_advisory:recent
        expr: |
          group by (namespace, pod, advisory) (last_over_time(poll_pipeline_advisory{advisory=~"restarted|crash-loop"}[2m]))
      - record: workload:poll_pipeline_restart_advisory:recent
        expr: |
          group by (namespace, gang, advisory) (
            pod:poll_pipeline_restart_advisory:recent
            * on (namespace, pod) group_left (gang) topk by (namespace, pod) (1, pod:poll_pipeline_gang_member:recent))
          or pod:poll_pipeline_restart_advisory:recent unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group
      # One series for each pod and each gang, with the labels of the setting pod_labels if it has any.
      # The agents' series have those already. An alert that groups them away gets them back from here.
      - record: workload:poll_pipeline_labels:info
        expr: |
          group without (instance, job, container) (poll_pipeline_workload_labels)
          or on (namespace, pod) topk by (namespace, pod) (1,
            group without (instance, job, container) (last_over_time(poll_pipeline_workload_labels[2m])))
          or on (namespace, pod, gang) group without (instance, job, pod, container) (poll_pipeline_gang_labels)
          or on (namespace, pod, gang) topk by (namespace, gang) (1,
            group without (instance, job, pod, container) (last_over_time(poll_pipeline_gang_labels[2m])))
          or on (namespace, pod, gang) group by (namespace, gang) (
            gang:poll_pipeline_gang_verdict:latest or pod:poll_pipeline_gang_member:recent)
          or on (namespace, pod, gang) group by (namespace, pod) (
            pod:poll_pipeline_step_advisory:recent or pod:poll_pipeline_restart_advisory:recent
            or poll_pipeline_advisory or poll_pipeline_pod_unscheduled)
      # Each reason of a stall or a death in words, for the alerts' text.
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: upload-stuck, cause: the peer has stopped taking data}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: close-wait-unread, cause: the peer closed the connection and nothing has read that}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: peer-silent, cause: the connection is open and nothing arrives}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: transfer-abandoned, cause: a download stopped and no connection is left}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: stopped, cause: a process is paused by a signal or a tracer}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: filesystem-wait, cause: a filesystem does not answer}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: gpu-fault, cause: a GPU of its node has failed}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: rdma-down, cause: an RDMA port of its node went down}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: worker-died, cause: a worker process has died}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: progress-overdue, cause: its progress line is overdue}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: failure-logged, cause: its log matched a failure pattern}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: deadlock, cause: its threads wait for each other}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: exit-hang, cause: the script has ended and the process cannot exit}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: collective-hang, cause: ranks wait in a collective that cannot finish}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: rendezvous-wait, cause: it waits for ranks that have not joined}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: debugger, cause: it is at a breakpoint}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: slow-peer, cause: a server is slow to answer}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: pipe-full, cause: it writes to a pipe that nobody reads}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: stdin-wait, cause: it waits for input at a prompt}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: lock-wait, cause: it waits for a file lock}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: sleeping, cause: it only sleeps}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: no-progress, cause: nothing advances and nothing shows why}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: exit-code, cause: it exited with an error}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: signal, cause: a signal killed it}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: oom-killed, cause: it ran out of memory}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: crash-loop, cause: it crashes after each restart}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: restarted, cause: it failed and was restarted in place}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: process-gone, cause: its main process has vanished}}
      - {record: "reason:poll_pipeline_cause:info", expr: vector(1), labels: {reason: node-lost, cause: its node has stopped answering}}

      # The culprit is no label, because a change of mind would then make a second alert.
      - alert: PollPipelineGangFailed
        expr: |
          workload:poll_pipeline_labels:info
          and on (namespace, gang) gang:poll_pipeline_gang_verdict:latest{status=~"stalled|transfer_wedged", confidence="high"}
        labels:
          severity: critical
        annotations: &gang
          summary: >-
            The gang {{ $labels.namespace }}/{{ $labels.gang }} has failed.
            {{- $gang := printf "namespace=%q, gang=%q" $labels.namespace $labels.gang }}
            {{ with printf "gang:poll_pipeline_gang_verdict:latest{%s, status!='running'}" $gang | query -}}
            It is {{ first . | label "status" }} ({{ first . | label "reason" }}), and
            {{ with first . | label "culprit" }}the culprit is {{ . }}{{ else }}no rank stands out{{ end }}.
            {{- else }}{{ with printf "gang:poll_pipeline_gang_verdict:latest{%s, culprit!=''}" $gang | query -}}
            It runs again, and the culprit was {{ first . | label "culprit" }}.
            {{- else }}{{ with printf "bottomk(1, pod:poll_pipeline_gang_death:timestamp{%s})" $gang | query -}}
            It runs again; {{ first . | label "pod" }} died first.
            {{- end }}{{ end }}{{ end }}
          description: &about-gang >-
            {{- $gang := printf "namespace=%q, gang=%q" $labels.namespace $labels.gang }}
            {{- $tool := "kubectl logs" }}{{ $pod := "" }}
            {{- range printf "bottomk(1, pod:poll_pipeline_gang_death:timestamp{%s})" $gang | query }}{{ $pod = .Labels.pod }}{{ end }}
            {{- range printf "gang:poll_pipeline_gang_verdict:latest{%s, culprit!=''}" $gang | query }}{{ $pod = .Labels.culprit }}{{ end }}
            {{- range printf "gang:poll_pipeline_gang_verdict:latest{%s, status!='running'}" $gang | query }}
            {{- if ne .Labels.status "dead" }}{{ $tool = "poll-pipeline explain" }}{{ $pod = "" }}{{ end }}
            {{- with .Labels.culprit }}{{ $pod = . }}{{ end }}
            {{- range printf "reason:poll_pipeline_cause:info{reason=%q}" .Labels.reason | query }}Cause: {{ .Labels.cause }}. {{ end }}
            {{- end }}
            {{- range printf "gang:poll_pipeline_stalled:seconds{%s}" $gang | query }}No progress for {{ humanizeDuration .Value }}. {{ end }}
            {{- range printf "topk(1, pod:poll_pipeline_verdict:held{namespace=%q, pod=%q, node!=''})" $labels.namespace $pod | query }}Culprit: {{ $pod }} on {{ .Labels.node }}. {{ end }}
            {{- range printf "topk(1, poll_pipeline_stuck_info{namespace=%q, pod=%q})" $labels.namespace $pod | query }}Stuck in {{ .Labels.place }}. {{ end }}
            {{- range printf "gang:poll_pipeline_gpus:sum{%s}" $gang | query }}GPUs held: {{ .Value }}. {{ end -}}
            Next: {{ with $pod }}{{ $tool }} -n {{ $labels.namespace }} {{ . }}{{ else }}poll-pipeline status -n {{ $labels.namespace }}{{ end }}
          runbook: docs/alerts.md#pollpipelinegangfailed
      # The wait lets the culprit's own verdict arrive, which may make it the page above.
      - alert: PollPipelineGangFailed
        expr: |
          workload:poll_pipeline_labels:info and on (namespace, gang) (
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
          description: &about-stall >-
            {{- $pod := printf "namespace=%q, pod=%q" $labels.namespace $labels.pod }}
            {{- range printf "topk(1, pod:poll_pipeline_verdict:held{%s})" $pod | query }}
            {{- range printf "reason:poll_pipeline_cause:info{reason=%q}" .Labels.reason | query }}Cause: {{ .Labels.cause }}. {{ end }}
            {{- end }}
            {{- range printf "pod:poll_pipeline_stalled:seconds{%s}" $pod | query }}No progress for {{ humanizeDuration .Value }}. {{ end }}
            {{- range printf "topk(1, poll_pipeline_stuck_info{%s})" $pod | query }}Stuck in {{ .Labels.place }}. {{ end }}
            {{- range printf "max(poll_pipeline_culprit_rank{%s})" $pod | query }}Culprit: rank {{ .Value }}. {{ end }}
            {{- with $labels.node }}Node: {{ . }}. {{ end }}
            {{- range printf "pod:poll_pipeline_gpus:recent{%s}" $pod | query }}GPUs held: {{ .Value }}. {{ end -}}
            Next: poll-pipeline explain -n {{ $labels.namespace }} {{ $labels.pod }}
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
          description: *about-stall
          runbook: docs/alerts.md#pollpipelinestalled
      - alert: PollPipelineStalled
        expr: |
          pod:poll_pipeline_verdict:held{status="stalled", confidence="low"}
          unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group
        labels:
          severity: warning
        annotations: *stalled

      # A wait may be meant, so low confidence only warns. But an hour of idle GPUs is worth a person's look.
      - alert: PollPipelineGpusHeld
        expr: |
          group without (job, status, reason, confidence) (
            pod:poll_pipeline_verdict:held{status=~"stalled|transfer_wedged", confidence="low"}
            and on (namespace, pod) time() - last_over_time(poll_pipeline_status_since_timestamp_seconds[2m]) >= 3600
            and on (namespace, pod) pod:poll_pipeline_gpus:recent)
          unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group
        labels:
          severity: critical
          scope: pod
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has seemed stalled for an hour, and holds GPUs."
          description: *about-stall
          runbook: docs/alerts.md#pollpipelinegpusheld
      - alert: PollPipelineGpusHeld
        expr: |
          workload:poll_pipeline_labels:info and on (namespace, gang) (
            gang:poll_pipeline_gang_verdict:latest{status=~"stalled|transfer_wedged", confidence="low"}
            and on (namespace, gang) gang:poll_pipeline_gpus:sum)
        for: 1h
        labels:
          severity: critical
          scope: gang
        annotations:
          summary: "The gang {{ $labels.namespace }}/{{ $labels.gang }} has seemed stalled for an hour, and holds GPUs."
          description: *about-gang
          runbook: docs/alerts.md#pollpipelinegpusheld

      # Not the verdict, which a restart replaces, nor a counter, whose first value has no increase.
      - alert: PollPipelineDied
        expr: |
          max without (instance) (last_over_time(poll_pipeline_last_death_timestamp_seconds[2m]))
          unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} died ({{ $labels.reason }})."
          description: >-
            {{- range printf "reason:poll_pipeline_cause:info{reason=%q}" $labels.reason | query }}Cause: {{ .Labels.cause }}. {{ end }}
            {{- range printf "round(vector(time() - %f))" $value | query }}It died {{ humanizeDuration .Value }} ago. {{ end }}
            {{- with $labels.node }}Node: {{ . }}. {{ end -}}
            Next: kubectl logs -n {{ $labels.namespace }} {{ $labels.pod }}
          runbook: docs/alerts.md#pollpipelinedied

      # Its container lived on, so no death was seen.
      - alert: PollPipelineRestarted
        expr: |
          workload:poll_pipeline_restart_advisory:recent{advisory="restarted"}
          * on (namespace, pod, gang) group_right (advisory) workload:poll_pipeline_labels:info
          unless on (namespace, pod, gang) workload:poll_pipeline_restart_advisory:recent{advisory="crash-loop"}
        labels:
          severity: warning
        annotations:
          summary: &restarted >-
            {{ $labels.namespace }}/{{ $labels.gang }}{{ $labels.pod }}
            {{ if eq $labels.advisory "crash-loop" }}is in a crash loop{{ else }}failed, and was restarted in place{{ end }}.
            {{- range printf "gang:poll_pipeline_gang_verdict:latest{namespace=%q, gang=%q, culprit!=''}" $labels.namespace $labels.gang | query }}
            The culprit is {{ .Labels.culprit }}.{{ end }}
          description: &incidents "Next: poll-pipeline incidents -n {{ $labels.namespace }}"
          runbook: docs/alerts.md#pollpipelinerestarted
      - alert: PollPipelineCrashLoop
        expr: |
          workload:poll_pipeline_restart_advisory:recent{advisory="crash-loop"}
          * on (namespace, pod, gang) group_right (advisory) workload:poll_pipeline_labels:info
        labels:
          severity: warning
        annotations:
          summary: *restarted
          description: *incidents
          runbook: docs/alerts.md#pollpipelinecrashloop

      # A training image can take a quarter of an hour to pull.
      - alert: PollPipelineNeverStarted
        expr: |
          max without (instance, confidence) (poll_pipeline_verdict_info{reason="not-started"})
          or on (namespace, pod) (workload:poll_pipeline_labels:info and on (namespace, pod) poll_pipeline_pod_unscheduled)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has not started for 30 minutes."
          description: "Next: kubectl describe pod -n {{ $labels.namespace }} {{ $labels.pod }}"
          runbook: docs/alerts.md#pollpipelineneverstarted

      - alert: PollPipelineProbeBlind
        expr: max without (instance) (poll_pipeline_signal_blind)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The watchdog can't read {{ $labels.namespace }}/{{ $labels.pod }} (signal: {{ $labels.signal }})."
          description: "Next: poll-pipeline doctor -n {{ $labels.namespace }} {{ $labels.pod }}"
          runbook: docs/alerts.md#pollpipelineprobeblind

      - alert: PollPipelineOomRisk
        expr: max without (instance) (poll_pipeline_advisory{advisory="oom-risk"})
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is on course to run out of memory."
          description: &status "Next: poll-pipeline status -n {{ $labels.namespace }}"
          runbook: docs/alerts.md#pollpipelineoomrisk

      - alert: PollPipelineChildOomKilled
        expr: max without (instance) (poll_pipeline_advisory{advisory="child-oom-killed"})
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has lost a process to the OOM killer."
          description: *status
          runbook: docs/alerts.md#pollpipelinechildoomkilled

      - alert: PollPipelineStraggler
        expr: max without (instance) (poll_pipeline_advisory{advisory="straggler"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds its gang back."
          description: *status
          runbook: docs/alerts.md#pollpipelinestraggler

      - alert: PollPipelineGpuIdle
        expr: max without (instance) (poll_pipeline_advisory{advisory="gpu-idle"})
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds GPUs that it does not use."
          description: *status
          runbook: docs/alerts.md#pollpipelinegpuidle

      - alert: PollPipelineCpuStarved
        expr: max without (instance) (poll_pipeline_advisory{advisory="cpu-starved"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is starved of CPU."
          description: *status
          runbook: docs/alerts.md#pollpipelinecpustarved

      # Every rank spins, so a gang gets one alert.
      - alert: PollPipelineCollectiveSpin
        expr: |
          workload:poll_pipeline_labels:info and on (namespace, gang) (
            pod:poll_pipeline_gang_member:recent and on (namespace, pod) poll_pipeline_advisory{advisory="collective-spin"})
          or workload:poll_pipeline_labels:info and on (namespace, pod) (
            poll_pipeline_advisory{advisory="collective-spin"} unless on (namespace, pod) pod:poll_pipeline_left_to_gang:group)
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.gang }}{{ $labels.pod }} seems to spin in a hung collective."
          description: *status
          runbook: docs/alerts.md#pollpipelinecollectivespin

      - alert: PollPipelineSlowdown
        expr: |
          workload:poll_pipeline_step_advisory:due{advisory="slowdown"}
          * on (namespace, pod, gang) group_right (advisory) workload:poll_pipeline_labels:info
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.gang }}{{ $labels.pod }} takes at least twice its usual time for a step."
          description: *status
          runbook: docs/alerts.md#pollpipelineslowdown

      - alert: PollPipelineLossNan
        expr: |
          workload:poll_pipeline_step_advisory:due{advisory="loss-nan"}
          * on (namespace, pod, gang) group_right (advisory) workload:poll_pipeline_labels:info
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.gang }}{{ $labels.pod }} trains on with a loss or gradient norm that is NaN or infinite."
          description: *status
          runbook: docs/alerts.md#pollpipelinelossnan

      # A stall has its own alert.
      - alert: PollPipelineStepOverdue
        expr: |
          workload:poll_pipeline_step_advisory:due{advisory="step-overdue"}
          * on (namespace, pod, gang) group_right (advisory) workload:poll_pipeline_labels:info
          unless on (namespace, pod) pod:poll_pipeline_verdict:held{status!="running"}
          unless on (namespace, gang) gang:poll_pipeline_gang_verdict:latest{status!="running"}
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.gang }}{{ $labels.pod }} still runs, but its next step has been overdue for a whole window."
          description: *status
          runbook: docs/alerts.md#pollpipelinestepoverdue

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

      # A namespace that is being deleted refuses Events, so only the webhook's drops count.
      - alert: PollPipelineDeliveryFailing
        expr: |
          (poll_pipeline_deliveries_pending > 0 and increase(poll_pipeline_delivery_failures_total[5m]) > 0)
          or increase(poll_pipeline_deliveries_dropped_total{sink=~"webhook.*"}[15m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The agent at {{ $labels.instance }} can't deliver its messages (sink: {{ $labels.sink }})."
          runbook: docs/alerts.md#pollpipelinedeliveryfailing

      - alert: PollPipelineStateUnwritable
        expr: poll_pipeline_state_unwritable == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent at {{ $labels.instance }} can't write to its state directory."
          runbook: docs/alerts.md#pollpipelinestateunwritable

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
        expr: max without (instance, job, pod, container) (poll_pipeline_recovery_needs_person)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Recovery needs a person ({{ $labels.reason }}){{ with $labels.namespace }} for {{ . }}{{ end }}{{ with $labels.owner }}/{{ . }}{{ end }}."
          runbook: docs/alerts.md#pollpipelinerecoveryneedsperson

      # Five minutes bridge a restart of the controller.
      - alert: PollPipelineSuspectNode
        expr: max by (node) (last_over_time(poll_pipeline_suspect_node_jobs[5m]))
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} unrelated jobs have failed on {{ $labels.node }} in 7 days, by hardware, network or a collective."
          description: "Next: poll-pipeline incidents -A --since 7d"
          runbook: docs/alerts.md#pollpipelinesuspectnode

      - alert: PollPipelineControllerAbsent
        expr: absent(poll_pipeline_controller_leader == 1)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "No controller leads, so no gang is judged."
          runbook: docs/alerts.md#pollpipelinecontrollerabsent
