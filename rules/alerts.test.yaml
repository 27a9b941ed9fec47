# Run with: promtool test rules rules/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a wedge pages at high confidence, warns at low, outlasts a failed scrape, and resolves when its pod goes
    interval: 1m
    input_series:
      - series: poll_pipeline_verdict_info{namespace="ml", pod="a", status="transfer_wedged", reason="close-wait-unread", confidence="high"}
        values: 1 1 stale
      - series: poll_pipeline_verdict_info{namespace="ml", pod="b", status="transfer_wedged", reason="peer-silent", confidence="low"}
        values: 1 1 stale
      - series: poll_pipeline_verdict_info{namespace="ml", pod="c", status="running", reason="cpu-bound", confidence="high"}
        values: 1x3
      - series: poll_pipeline_verdict_info{namespace="ml", pod="deleted", status="transfer_wedged", reason="peer-silent", confidence="high"}
        values: 1 stale
      - series: poll_pipeline_verdict_info{namespace="ml", pod="deleted", status="unknown", reason="deleted", confidence="low"}
        values: _ 1 stale
    alert_rule_test:
      - alertname: PollPipelineTransferWedged
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml, pod: a, status: transfer_wedged, reason: close-wait-unread, confidence: high}
            exp_annotations:
              summary: A transfer in ml/a is wedged (close-wait-unread).
              description: "Cause: the peer closed the connection and nothing has read that. Next: poll-pipeline explain -n ml a"
              runbook: docs/alerts.md#pollpipelinetransferwedged
          - exp_labels: {severity: warning, namespace: ml, pod: b, status: transfer_wedged, reason: peer-silent, confidence: low}
            exp_annotations:
              summary: A transfer in ml/b is wedged (peer-silent).
              description: "Cause: the connection is open and nothing arrives. Next: poll-pipeline explain -n ml b"
              runbook: docs/alerts.md#pollpipelinetransferwedged
      - {alertname: PollPipelineStalled, eval_time: 0m, exp_alerts: []}
      - {alertname: PollPipelineTransferWedged, eval_time: 4m, exp_alerts: []}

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
              description: "Cause: a filesystem does not answer. Next: poll-pipeline explain -n ml a"
              runbook: docs/alerts.md#pollpipelinestalled
          - exp_labels: {severity: warning, namespace: ml, pod: b, status: stalled, reason: sleeping, confidence: low}
            exp_annotations:
              summary: ml/b has stalled (sleeping).
              description: "Cause: it only sleeps. Next: poll-pipeline explain -n ml b"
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
              description: "Cause: it ran out of memory. It died 10s ago. Next: kubectl logs -n ml a"
              runbook: docs/alerts.md#pollpipelinedied
      - {alertname: PollPipelineDied, eval_time: 13m, exp_alerts: []}

  - name: a pod that never starts alerts, and a slow pull does not
    interval: 1m
    input_series:
      - series: poll_pipeline_verdict_info{namespace="ml", pod="never", status="unknown", reason="not-started"}
        values: 1x31
      - series: poll_pipeline_verdict_info{namespace="ml", pod="slow", status="unknown", reason="not-started"}
        values: 1x20 stale
      - series: poll_pipeline_pod_unscheduled{namespace="ml", pod="never"}
        values: 1x31
      - series: poll_pipeline_pod_unscheduled{namespace="ml", pod="no-node"}
        values: 1x31
    alert_rule_test:
      - {alertname: PollPipelineNeverStarted, eval_time: 20m, exp_alerts: []}
      - alertname: PollPipelineNeverStarted
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: never, status: unknown, reason: not-started}
            exp_annotations:
              summary: ml/never has not started for 30 minutes.
              description: "Next: kubectl describe pod -n ml never"
              runbook: docs/alerts.md#pollpipelineneverstarted
          - exp_labels: {severity: warning, namespace: ml, pod: no-node}
            exp_annotations:
              summary: ml/no-node has not started for 30 minutes.
              description: "Next: kubectl describe pod -n ml no-node"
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
              description: "Next: poll-pipeline doctor -n ml a"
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

  - name: a gang that two agents watch pages once and names the culprit, also across a takeover
    interval: 1m
    input_series:
      - series: poll_pipeline_verdict_info{instance="one", namespace="ml", pod="r0", status="stalled", reason="no-progress", confidence="low"}
        values: _ 1x9
      - series: poll_pipeline_verdict_info{instance="two", namespace="ml", pod="r1", status="stalled", reason="stopped", confidence="high"}
        values: _ 1x9
      - series: poll_pipeline_gang_member_info{instance="old", namespace="ml", pod="r0", gang="job/ring"}
        values: 1 1 1 stale
      - series: poll_pipeline_gang_member_info{instance="old", namespace="ml", pod="r1", gang="job/ring"}
        values: 1 1 1 stale
      - series: poll_pipeline_gang_member_info{instance="new", namespace="ml", pod="r0", gang="job/ring"}
        values: _x4 1 1 stale
      - series: poll_pipeline_gang_member_info{instance="new", namespace="ml", pod="r1", gang="job/ring"}
        values: _x4 1 1 stale
      - series: poll_pipeline_gang_verdict_timestamp_seconds{instance="old", namespace="ml", gang="job/ring", status="running", reason="logging", confidence="high"}
        values: 0 60 stale
      - series: poll_pipeline_gang_verdict_timestamp_seconds{instance="old", namespace="ml", gang="job/ring", status="stalled", reason="stopped", confidence="high", culprit="r1"}
        values: _ _ 120 stale
      - series: poll_pipeline_gang_verdict_timestamp_seconds{instance="new", namespace="ml", gang="job/ring", status="stalled", reason="stopped", confidence="high", culprit="r1"}
        values: _x4 240 300 stale
    alert_rule_test:
      # The agents are a scrape ahead of the controller.
      - {alertname: PollPipelineStalled, eval_time: 1m, exp_alerts: []}
      - alertname: PollPipelineGangFailed
        eval_time: 2m
        exp_alerts: &ring
          - exp_labels: {severity: critical, namespace: ml, gang: job/ring}
            exp_annotations:
              summary: The gang ml/job/ring has failed. It is stalled (stopped), and the culprit is r1.
              description: "Cause: a process is paused by a signal or a tracer. Next: poll-pipeline explain -n ml r1"
              runbook: docs/alerts.md#pollpipelinegangfailed
      - {alertname: PollPipelineGangFailed, eval_time: 3m, exp_alerts: *ring}
      - {alertname: PollPipelineStalled, eval_time: 3m, exp_alerts: []}
      - {alertname: PollPipelineGangFailed, eval_time: 5m, exp_alerts: *ring}
      # The controller has gone for good.
      - {alertname: PollPipelineGangFailed, eval_time: 8m, exp_alerts: []}
      - alertname: PollPipelineStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: r0, status: stalled, reason: no-progress, confidence: low}
            exp_annotations:
              summary: ml/r0 has stalled (no-progress).
              description: "Cause: nothing advances and nothing shows why. Next: poll-pipeline explain -n ml r0"
              runbook: docs/alerts.md#pollpipelinestalled
          - exp_labels: {severity: critical, namespace: ml, pod: r1, status: stalled, reason: stopped, confidence: high}
            exp_annotations:
              summary: ml/r1 has stalled (stopped).
              description: "Cause: a process is paused by a signal or a tracer. Next: poll-pipeline explain -n ml r1"
              runbook: docs/alerts.md#pollpipelinestalled

  - name: a rank that waits on a peer raises nothing, and a gang in which none stands out warns
    interval: 1m
    input_series:
      - series: poll_pipeline_verdict_info{namespace="ml", pod="r0", status="stalled", reason="no-progress", confidence="low"}
        values: 1x6
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r0", gang="ring"}
        values: 1x6
      - series: poll_pipeline_gang_verdict_timestamp_seconds{namespace="ml", gang="ring", status="running", reason="cpu-bound", confidence="high"}
        values: 0+60x3 stale
      - series: poll_pipeline_gang_verdict_timestamp_seconds{namespace="ml", gang="ring", status="stalled", reason="no-progress", confidence="low"}
        values: _x4 240+60x2
    alert_rule_test:
      - {alertname: PollPipelineStalled, eval_time: 3m, exp_alerts: []}
      - {alertname: PollPipelineGangFailed, eval_time: 3m, exp_alerts: []}
      - alertname: PollPipelineGangFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, gang: ring}
            exp_annotations:
              summary: The gang ml/ring has failed. It is stalled (no-progress), and no rank stands out.
              description: "Cause: nothing advances and nothing shows why. Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinegangfailed

  - name: ranks that die before the controller is scraped warn once, though they run again
    interval: 1m
    input_series:
      - series: poll_pipeline_controller_leader
        values: 1x4
      - series: poll_pipeline_gang_joined_timestamp_seconds{namespace="ml", pod="r0"}
        values: 0x4
      - series: poll_pipeline_gang_joined_timestamp_seconds{namespace="ml", pod="r1"}
        values: 0x4
      - series: poll_pipeline_last_death_timestamp_seconds{namespace="ml", pod="r0", reason="exit-code"}
        values: _ 40x3
      - series: poll_pipeline_last_death_timestamp_seconds{namespace="ml", pod="r1", reason="oom-killed"}
        values: _ 20x3
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r0", gang="ring"}
        values: _ _ 1x2
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r1", gang="ring"}
        values: _ _ 1x2
    alert_rule_test:
      - {alertname: PollPipelineDied, eval_time: 1m, exp_alerts: []}
      - {alertname: PollPipelineDied, eval_time: 3m, exp_alerts: []}
      - alertname: PollPipelineGangFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, gang: ring}
            exp_annotations:
              summary: The gang ml/ring has failed. It runs again; r1 died first.
              description: "Next: kubectl logs -n ml r1"
              runbook: docs/alerts.md#pollpipelinegangfailed

  - name: a restart in place warns once for a gang, with its culprit, and a crash loop takes its place
    interval: 1m
    input_series:
      - series: poll_pipeline_advisory{namespace="ml", pod="r0", advisory="restarted"}
        values: 1x6
      - series: poll_pipeline_advisory{namespace="ml", pod="r1", advisory="crash-loop"}
        values: _x3 1x3
      - series: poll_pipeline_advisory{namespace="ml", pod="lone", advisory="restarted"}
        values: 1 stale
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r0", gang="ring"}
        values: 1x6
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r1", gang="ring"}
        values: 1x6
      - series: poll_pipeline_gang_verdict_timestamp_seconds{namespace="ml", gang="ring", status="running", reason="logging", confidence="high", culprit="r1"}
        values: 0+60x6
    alert_rule_test:
      - alertname: PollPipelineRestarted
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, gang: ring, advisory: restarted}
            exp_annotations:
              summary: ml/ring failed, and was restarted in place. The culprit is r1.
              description: "Next: poll-pipeline incidents -n ml"
              runbook: docs/alerts.md#pollpipelinerestarted
          - exp_labels: {severity: warning, namespace: ml, pod: lone, advisory: restarted}
            exp_annotations:
              summary: ml/lone failed, and was restarted in place.
              description: "Next: poll-pipeline incidents -n ml"
              runbook: docs/alerts.md#pollpipelinerestarted
      - {alertname: PollPipelineRestarted, eval_time: 5m, exp_alerts: []}
      - alertname: PollPipelineCrashLoop
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, gang: ring, advisory: crash-loop}
            exp_annotations:
              summary: ml/ring is in a crash loop. The culprit is r1.
              description: "Next: poll-pipeline incidents -n ml"
              runbook: docs/alerts.md#pollpipelinecrashloop

  - name: a gang that runs again is said to have had the controller's culprit, whoever died first
    interval: 1m
    input_series:
      - series: poll_pipeline_last_death_timestamp_seconds{namespace="ml", pod="r0", reason="exit-code"}
        values: 20x3
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r0", gang="ring"}
        values: 1x3
      - series: poll_pipeline_gang_verdict_timestamp_seconds{namespace="ml", gang="ring", status="running", reason="logging", confidence="high", culprit="r1"}
        values: 0+60x3
    alert_rule_test:
      - alertname: PollPipelineGangFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, gang: ring}
            exp_annotations:
              summary: The gang ml/ring has failed. It runs again, and the culprit was r1.
              description: "Next: kubectl logs -n ml r1"
              runbook: docs/alerts.md#pollpipelinegangfailed

  - name: ranks that hang on after a dead peer's series have ended still warn
    interval: 1m
    input_series:
      - series: poll_pipeline_gang_verdict_timestamp_seconds{namespace="ml", gang="ring", status="dead", reason="signal", confidence="high", culprit="r1"}
        values: 0 60
    alert_rule_test:
      - alertname: PollPipelineGangFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, gang: ring}
            exp_annotations:
              summary: The gang ml/ring has failed. It is dead (signal), and the culprit is r1.
              description: "Cause: a signal killed it. Next: kubectl logs -n ml r1"
              runbook: docs/alerts.md#pollpipelinegangfailed

  - name: a new pod that the controller does not take for a rank alerts for itself
    interval: 1m
    input_series:
      - series: poll_pipeline_controller_leader
        values: 1x3
      - series: poll_pipeline_gang_joined_timestamp_seconds{namespace="ml", pod="sweep-0"}
        values: 0x3
      - series: poll_pipeline_last_death_timestamp_seconds{namespace="ml", pod="sweep-0", reason="oom-killed"}
        values: _ 20x2
    alert_rule_test:
      - alertname: PollPipelineDied
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: sweep-0, reason: oom-killed}
            exp_annotations:
              summary: ml/sweep-0 died (oom-killed).
              description: "Cause: it ran out of memory. It died 1m 40s ago. Next: kubectl logs -n ml sweep-0"
              runbook: docs/alerts.md#pollpipelinedied

  - name: a hung collective warns once for a gang, and for each pod outside one
    interval: 1m
    input_series:
      - series: poll_pipeline_advisory{namespace="ml", pod="r0", advisory="collective-spin"}
        values: "1"
      - series: poll_pipeline_advisory{namespace="ml", pod="r1", advisory="collective-spin"}
        values: "1"
      - series: poll_pipeline_advisory{namespace="ml", pod="alone", advisory="collective-spin"}
        values: "1"
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r0", gang="ring"}
        values: "1"
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r1", gang="ring"}
        values: "1"
    alert_rule_test:
      - alertname: PollPipelineCollectiveSpin
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, gang: ring}
            exp_annotations:
              summary: ml/ring seems to spin in a hung collective.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinecollectivespin
          - exp_labels: {severity: warning, namespace: ml, pod: alone}
            exp_annotations:
              summary: ml/alone seems to spin in a hung collective.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinecollectivespin

  - name: each other advisory warns, and those that come and go only when they last
    interval: 1m
    input_series:
      - series: poll_pipeline_advisory{namespace="ml", pod="a", advisory="oom-risk"}
        values: 1x15
      - series: poll_pipeline_advisory{namespace="ml", pod="a", advisory="child-oom-killed"}
        values: 1x15
      - series: poll_pipeline_advisory{namespace="ml", pod="a", advisory="straggler"}
        values: 1x15
      - series: poll_pipeline_advisory{namespace="ml", pod="a", advisory="gpu-idle"}
        values: 1x15
      - series: poll_pipeline_advisory{namespace="ml", pod="a", advisory="cpu-starved"}
        values: 1x15
    alert_rule_test:
      - alertname: PollPipelineOomRisk
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, advisory: oom-risk}
            exp_annotations:
              summary: ml/a is on course to run out of memory.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelineoomrisk
      - alertname: PollPipelineChildOomKilled
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, advisory: child-oom-killed}
            exp_annotations:
              summary: ml/a has lost a process to the OOM killer.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinechildoomkilled
      - {alertname: PollPipelineStraggler, eval_time: 4m, exp_alerts: []}
      - alertname: PollPipelineStraggler
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, advisory: straggler}
            exp_annotations:
              summary: ml/a holds its gang back.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinestraggler
      - alertname: PollPipelineGpuIdle
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, advisory: gpu-idle}
            exp_annotations:
              summary: ml/a holds GPUs that it does not use.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinegpuidle
      - {alertname: PollPipelineCpuStarved, eval_time: 14m, exp_alerts: []}
      - alertname: PollPipelineCpuStarved
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, advisory: cpu-starved}
            exp_annotations:
              summary: ml/a is starved of CPU.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinecpustarved

  - name: a slowdown and a NaN loss warn at once, through an agent's restart, and once for a gang
    interval: 1m
    input_series:
      - series: poll_pipeline_advisory{namespace="ml", pod="a", advisory="slowdown", instance="old"}
        values: 1x3 stale
      - series: poll_pipeline_advisory{namespace="ml", pod="a", advisory="slowdown", instance="new"}
        values: _x5 1x3 stale
      - series: poll_pipeline_advisory{namespace="ml", pod="r0", advisory="loss-nan"}
        values: 1x5
      - series: poll_pipeline_advisory{namespace="ml", pod="r1", advisory="loss-nan"}
        values: 1x5
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r0", gang="ring"}
        values: 1x5
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r1", gang="ring"}
        values: 1x5
    alert_rule_test:
      - alertname: PollPipelineLossNan
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, gang: ring, advisory: loss-nan}
            exp_annotations:
              summary: ml/ring trains on with a loss or gradient norm that is NaN or infinite.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinelossnan
      - alertname: PollPipelineSlowdown
        eval_time: 0m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, advisory: slowdown}
            exp_annotations:
              summary: ml/a takes at least twice its usual time for a step.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelineslowdown
      - alertname: PollPipelineSlowdown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, advisory: slowdown}
            exp_annotations:
              summary: ml/a takes at least twice its usual time for a step.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelineslowdown
      - {alertname: PollPipelineSlowdown, eval_time: 11m, exp_alerts: []}

  - name: an overdue step warns once it has lasted the pod's own window, unless the job has stalled
    interval: 1m
    input_series:
      - series: poll_pipeline_advisory{namespace="ml", pod="a", advisory="step-overdue"}
        values: 1x30
      - series: poll_pipeline_advisory{namespace="ml", pod="patient", advisory="step-overdue"}
        values: 1x30
      - series: poll_pipeline_advisory{namespace="ml", pod="hung", advisory="step-overdue"}
        values: 1x30
      - series: poll_pipeline_advisory{namespace="ml", pod="evaluates", advisory="step-overdue"}
        values: 1x6 stale _x3 1x6 stale
      - series: poll_pipeline_advisory{namespace="ml", pod="r0", advisory="step-overdue"}
        values: 1x30
      - series: poll_pipeline_advisory{namespace="ml", pod="h0", advisory="step-overdue"}
        values: 1x30
      - series: poll_pipeline_window_seconds{namespace="ml", pod="a"}
        values: 600x30
      - series: poll_pipeline_window_seconds{namespace="ml", pod="patient"}
        values: 3600x30
      - series: poll_pipeline_window_seconds{namespace="ml", pod="hung"}
        values: 600x30
      - series: poll_pipeline_window_seconds{namespace="ml", pod="evaluates"}
        values: 600x30
      - series: poll_pipeline_window_seconds{namespace="ml", pod="r0"}
        values: 900x30
      - series: poll_pipeline_window_seconds{namespace="ml", pod="h0"}
        values: 600x30
      - series: poll_pipeline_verdict_info{namespace="ml", pod="a", status="running"}
        values: 1x30
      - series: poll_pipeline_verdict_info{namespace="ml", pod="hung", status="stalled"}
        values: 1x30
      - series: poll_pipeline_verdict_info{namespace="ml", pod="r0", status="stalled"}
        values: 1x30
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r0", gang="ring"}
        values: 1x30
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="h0", gang="hung-ring"}
        values: 1x30
      - series: poll_pipeline_gang_verdict_timestamp_seconds{namespace="ml", gang="ring", status="running"}
        values: 0+60x30
      - series: poll_pipeline_gang_verdict_timestamp_seconds{namespace="ml", gang="hung-ring", status="stalled"}
        values: 0+60x30
    alert_rule_test:
      - {alertname: PollPipelineStepOverdue, eval_time: 9m, exp_alerts: []}
      - alertname: PollPipelineStepOverdue
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, advisory: step-overdue}
            exp_annotations:
              summary: ml/a still runs, but its next step has been overdue for a whole window.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinestepoverdue
      - alertname: PollPipelineStepOverdue
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, pod: a, advisory: step-overdue}
            exp_annotations:
              summary: ml/a still runs, but its next step has been overdue for a whole window.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinestepoverdue
          - exp_labels: {severity: warning, namespace: ml, gang: ring, advisory: step-overdue}
            exp_annotations:
              summary: ml/ring still runs, but its next step has been overdue for a whole window.
              description: "Next: poll-pipeline status -n ml"
              runbook: docs/alerts.md#pollpipelinestepoverdue

  - name: an agent that is lost or out of reach warns, and so do controllers of which none leads
    interval: 1m
    input_series:
      - series: poll_pipeline_agent_lost_pods{lease="node-1"}
        values: 8x10
      - series: poll_pipeline_agent_unreachable_pods{lease="node-2"}
        values: 8x10
      - series: poll_pipeline_controller_leader
        values: 1x10 0x11
    alert_rule_test:
      - alertname: PollPipelineAgentLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, lease: node-1}
            exp_annotations:
              summary: The agent with the Lease node-1 is lost, and nothing watches its pods.
              runbook: docs/alerts.md#pollpipelineagentlost
      - alertname: PollPipelineAgentUnreachable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, lease: node-2}
            exp_annotations:
              summary: The controller can't reach the agent with the Lease node-2.
              runbook: docs/alerts.md#pollpipelineagentunreachable
      - {alertname: PollPipelineControllerAbsent, eval_time: 20m, exp_alerts: []}
      - alertname: PollPipelineControllerAbsent
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No controller leads, so no gang is judged.
              runbook: docs/alerts.md#pollpipelinecontrollerabsent

  - name: what recovery leaves to a person warns until it is dealt with
    interval: 1m
    input_series:
      - series: poll_pipeline_recovery_needs_person{instance="a", pod="controller", namespace="ml", owner="Job/train", reason="attempts-exhausted", label_team="vision"}
        values: 1x5 stale
      - series: poll_pipeline_recovery_needs_person{reason="breaker-opened"}
        values: 1x5 stale
      - series: poll_pipeline_recovery_needs_person{namespace="ml", reason="breaker-opened"}
        values: 1x5 stale
      - series: poll_pipeline_recovery_needs_person{reason="state-unavailable"}
        values: _ 1x1 stale
    alert_rule_test:
      - alertname: PollPipelineRecoveryNeedsPerson
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, owner: Job/train, reason: attempts-exhausted, label_team: vision}
            exp_annotations:
              summary: Recovery needs a person (attempts-exhausted) for ml/Job/train.
              runbook: docs/alerts.md#pollpipelinerecoveryneedsperson
          - exp_labels: {severity: warning, namespace: ml, reason: breaker-opened}
            exp_annotations:
              summary: Recovery needs a person (breaker-opened) for ml.
              runbook: docs/alerts.md#pollpipelinerecoveryneedsperson
          - exp_labels: {severity: warning, reason: breaker-opened}
            exp_annotations:
              summary: Recovery needs a person (breaker-opened).
              runbook: docs/alerts.md#pollpipelinerecoveryneedsperson
      - {alertname: PollPipelineRecoveryNeedsPerson, eval_time: 6m, exp_alerts: []}

  - name: a stall of low confidence pages after an hour if it holds GPUs, with all that is known of it
    interval: 1m
    input_series:
      - series: poll_pipeline_verdict_info{namespace="ml", pod="gpu", node="n1", status="stalled", reason="sleeping", confidence="low"}
        values: 1x62
      - series: poll_pipeline_status_since_timestamp_seconds{namespace="ml", pod="gpu"}
        values: 0x62
      - series: poll_pipeline_quiet_seconds{namespace="ml", pod="gpu"}
        values: 900.4+60x62
      - series: poll_pipeline_culprit_rank{namespace="ml", pod="gpu"}
        values: 0x62
      - series: poll_pipeline_workload_gpus{namespace="ml", pod="gpu"}
        values: 8x62
      - series: poll_pipeline_verdict_info{namespace="ml", pod="cpu", status="stalled", reason="sleeping", confidence="low"}
        values: 1x62
      - series: poll_pipeline_status_since_timestamp_seconds{namespace="ml", pod="cpu"}
        values: 0x62
      - series: poll_pipeline_verdict_info{namespace="ml", pod="paged", status="transfer_wedged", reason="peer-silent", confidence="high"}
        values: 1x62
      - series: poll_pipeline_status_since_timestamp_seconds{namespace="ml", pod="paged"}
        values: 0x62
      - series: poll_pipeline_workload_gpus{namespace="ml", pod="paged"}
        values: 8x62
    alert_rule_test:
      - {alertname: PollPipelineGpusHeld, eval_time: 59m, exp_alerts: []}
      - alertname: PollPipelineGpusHeld
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: critical, scope: pod, namespace: ml, pod: gpu, node: n1}
            exp_annotations:
              summary: ml/gpu has seemed stalled for an hour, and holds GPUs.
              description: >-
                Cause: it only sleeps. No progress for 1h 15m 0s. Culprit: rank 0. Node: n1. GPUs held: 8.
                Next: poll-pipeline explain -n ml gpu
              runbook: docs/alerts.md#pollpipelinegpusheld

  - name: a gang's hour counts from its own stall, and not from that of a rank that waited for a peer
    interval: 1m
    input_series:
      - series: poll_pipeline_verdict_info{namespace="ml", pod="r0", node="n1", status="stalled", reason="no-progress", confidence="low"}
        values: 1x72
      - series: poll_pipeline_verdict_info{namespace="ml", pod="r1", node="n2", status="stalled", reason="sleeping", confidence="low"}
        values: _x10 1x62
      - series: poll_pipeline_status_since_timestamp_seconds{namespace="ml", pod="r0"}
        values: 0x72
      - series: poll_pipeline_status_since_timestamp_seconds{namespace="ml", pod="r1"}
        values: _x10 600x62
      - series: poll_pipeline_workload_gpus{namespace="ml", pod="r0"}
        values: 8x72
      - series: poll_pipeline_workload_gpus{namespace="ml", pod="r1"}
        values: 8x72
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r0", gang="ring"}
        values: 1x72
      - series: poll_pipeline_gang_member_info{namespace="ml", pod="r1", gang="ring"}
        values: 1x72
      - series: poll_pipeline_gang_verdict_timestamp_seconds{namespace="ml", gang="ring", status="stalled", reason="sleeping", confidence="low", culprit="r1"}
        values: _x10 600+60x62
    alert_rule_test:
      - {alertname: PollPipelineGpusHeld, eval_time: 69m, exp_alerts: []}
      - alertname: PollPipelineGpusHeld
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: critical, scope: gang, namespace: ml, gang: ring}
            exp_annotations:
              summary: The gang ml/ring has seemed stalled for an hour, and holds GPUs.
              description: >-
                Cause: it only sleeps. No progress for 1h 0m 0s. Culprit: r1 on n2. GPUs held: 16.
                Next: poll-pipeline explain -n ml r1
              runbook: docs/alerts.md#pollpipelinegpusheld

  - name: a suspect node warns once, through a change of leader, until it is no longer suspect
    interval: 1m
    input_series:
      - series: poll_pipeline_suspect_node_jobs{instance="old", node="gpu-7"}
        values: 3 3 stale
      - series: poll_pipeline_suspect_node_jobs{instance="new", node="gpu-7"}
        values: _x5 4 stale
    alert_rule_test:
      - alertname: PollPipelineSuspectNode
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, node: gpu-7}
            exp_annotations:
              summary: 3 unrelated jobs have failed on gpu-7 in 7 days, by hardware, network or a collective.
              description: "Next: poll-pipeline incidents -A --since 7d"
              runbook: docs/alerts.md#pollpipelinesuspectnode
      - alertname: PollPipelineSuspectNode
        eval_time: 11m
        exp_alerts: []

  - name: a lasting outage of a sink warns, and so does a message that the webhook refused
    interval: 1m
    input_series:
      - series: poll_pipeline_deliveries_pending{instance="down", sink="event"}
        values: 1x12
      - series: poll_pipeline_delivery_failures_total{instance="down", sink="event"}
        values: 0+4x12
      - series: poll_pipeline_deliveries_pending{instance="passing", sink="webhook"}
        values: 1x4 0x8
      - series: poll_pipeline_delivery_failures_total{instance="passing", sink="webhook"}
        values: 0+4x4 16x8
      - series: poll_pipeline_deliveries_dropped_total{instance="refused", sink="webhook"}
        values: 0 1x11
      - series: poll_pipeline_deliveries_dropped_total{instance="refused", sink="event"}
        values: 0 1x11
    alert_rule_test:
      - alertname: PollPipelineDeliveryFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: down, sink: event}
            exp_annotations:
              summary: "The agent at down can't deliver its messages (sink: event)."
              runbook: docs/alerts.md#pollpipelinedeliveryfailing
          - exp_labels: {severity: warning, instance: refused, sink: webhook}
            exp_annotations:
              summary: "The agent at refused can't deliver its messages (sink: webhook)."
              runbook: docs/alerts.md#pollpipelinedeliveryfailing

  - name: a state directory that stays unwritable warns
    interval: 1m
    input_series:
      - series: poll_pipeline_state_unwritable{instance="full"}
        values: 1x5
      - series: poll_pipeline_state_unwritable{instance="cleared"}
        values: 1 1 0x3
    alert_rule_test:
      - alertname: PollPipelineStateUnwritable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: The agent at full can't write to its state directory.
              runbook: docs/alerts.md#pollpipelinestateunwritable

  - name: alerts that group series keep the chosen labels, and name the stuck function if it is exported
    interval: 1m
    input_series:
      - series: poll_pipeline_gang_verdict_timestamp_seconds{namespace="ml", gang="ring", status="stalled", reason="deadlock", confidence="high", culprit="ring-1"}
        values: 0+60x40
      - series: poll_pipeline_gang_labels{namespace="ml", gang="ring", label_team="vision", pod="controller", instance="c"}
        values: 1 1 stale 1x37
      - series: poll_pipeline_stuck_info{namespace="ml", pod="ring-1", place="save (train.py:88)"}
        values: 1x40
      - series: poll_pipeline_advisory{namespace="ml", pod="a", advisory="slowdown", label_team="speech"}
        values: 1x40
      - series: poll_pipeline_workload_labels{namespace="ml", pod="a", container="main", label_team="speech", instance="n"}
        values: 1x40
      - series: poll_pipeline_pod_unscheduled{namespace="ml", pod="b"}
        values: 1x40
      - series: poll_pipeline_workload_labels{namespace="ml", pod="b", label_team="robots", instance="c"}
        values: 1x40
    alert_rule_test:
      - alertname: PollPipelineGangFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: ml, gang: ring, label_team: vision}
            exp_annotations:
              summary: The gang ml/ring has failed. It is stalled (deadlock), and the culprit is ring-1.
              description: "Cause: its threads wait for each other. Stuck in save (train.py:88). Next: poll-pipeline explain -n ml ring-1"
              runbook: docs/alerts.md#pollpipelinegangfailed
    promql_expr_test:
      - expr: count by (alertname, label_team) (ALERTS{alertstate="firing", namespace="ml"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="PollPipelineGangFailed", label_team="vision"}', value: 1}
          - {labels: '{alertname="PollPipelineSlowdown", label_team="speech"}', value: 1}
          - {labels: '{alertname="PollPipelineNeverStarted", label_team="robots"}', value: 1}
