# Helm refuses an unknown key, and a bad value in `settings` or `recovery`.
# Each comment line that starts with "--" becomes a row in docs/deploy.md. After a change, run docs/generate_values.py.

# -- `node`, `exec` or `sidecar`.
# node:    a DaemonSet that reads each node's /proc and pod logs.
# exec:    one Deployment that execs into the pods, for those who may not touch nodes.
# sidecar: no agent of its own; a Role, and a template for your pods to include.
mode: node

# No image is published. `make push` sends one to your registry, with a chart that names it here.
image:
  repository: localhost/poll-pipeline
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# -- Which pods to watch.
selector: poll-pipeline/watch=true
# -- One namespace, or `*`. The default is all in node mode, else the release's.
# A release that watches one namespace needs only a Role.
watchNamespace: ""
# -- Watch pods that have no label.
# A pod opts out with the label poll-pipeline/watch=false. The chart's own pods, and those with its sidecar,
# are left out. A selector of your own still applies.
watchUnlabeled: false

# -- Any setting but `state_dir`, such as `stall_after: 30m`.
# webhook_url, webhook_secret and webhook_routes are kept in a Secret. Settings reach only the chart's pods:
# `watch` and `check` judge by their own settings and the pod's annotations.
settings: {}
# More variables, such as POLL_PIPELINE_WEBHOOK_SECRET from a Secret of your own.
env: []
# More for the node or exec agent: arguments of `serve`, the pod's volumes and the container's mounts.
extraArgs: []
extraVolumes: []
extraVolumeMounts: []

node:
  # -- Where nodes keep history.
  # The agent's own directory below it is the one host path that is writable, and `helm uninstall` leaves it.
  # Empty keeps history in the pod, so that an upgrade forgets it.
  stateHostPath: /var/lib/poll-pipeline
  # -- Ask NVIDIA's runtime for nvidia-smi.
  # This sets NVIDIA_VISIBLE_DEVICES=all and NVIDIA_DRIVER_CAPABILITIES=utility, and allots no GPU. It works only
  # where that is the default runtime, or with runtimeClassName. Elsewhere the agent reads the node's dcgm-exporter.
  nvidia: true
  # On OpenShift, the SecurityContextConstraints that the agent's account may use.
  securityContextConstraints: ""

exec:
  # -- A PersistentVolumeClaim for history.
  # Without one, history lasts as long as the agent's pod.
  stateClaim: ""
  # The group that gets that volume. null leaves it to the cluster.
  fsGroup: 65532

sidecar:
  # -- Your trainers' service accounts.
  # The sidecar runs under them, so they get its Role. The chart's own is always included.
  serviceAccounts: []
  # Run a 30-second Job that shows the sidecar in place. A Job cannot be changed, so turn this off to upgrade.
  exampleJob: false

# It shares settings, env, priorityClassName, podLabels and podAnnotations with the agents.
controller:
  # -- Install the controller, except in sidecar mode.
  enabled: true
  # One leads. Any other stands by, and serves verdicts too.
  replicas: 1
  resources:
    requests:
      cpu: 50m
      memory: 128Mi
    limits:
      memory: 512Mi
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations: []

# The recovery policy, in the YAML that `poll-pipeline simulate --policy` takes. docs/recovery.md lists its keys.
# A change restarts the controller.
recovery:
  # -- Evict stalled pods that opt in.
  # Only then does the controller get the permissions for that.
  enabled: false
  dry_run: false

# A record of each stall and death, kept as a custom resource in the pod's namespace.
incidents:
  # -- Keep incidents. Unset means on in a cluster-wide node install.
  # It takes cluster-wide rights to add the resource's definition, so watchNamespace or rbac.create=false
  # turns the default off.
  enabled: null
  # -- How long an ended incident is kept.
  maxAge: 30d
  # -- How many each namespace keeps.
  # Those that ended first are deleted first, and open ones stay.
  maxCount: 200

serviceAccount:
  create: true
  # Empty means the release's full name. The controller's account is this with "-controller".
  name: ""
rbac:
  create: true
admissionPolicy:
  # -- Limit what the chart's accounts may change. Unset means on where possible.
  # That is from Kubernetes 1.30, if the chart makes the accounts and a ClusterRole. Each account is held to its
  # own annotation and Lease, and a node agent to its own node. A mutating webhook that changes pods on every
  # update must exempt these accounts, or their annotations are refused.
  enabled: null

# Merged over the container's security context. Where SELinux is enforced, use seLinuxOptions to give the node
# agent a type that may read the host. A sidecar beside a trainer that runs as root needs
# {runAsNonRoot: false, runAsUser: 0, runAsGroup: 0, capabilities: {add: [SYS_PTRACE, DAC_READ_SEARCH]}}.
# Where those are forbidden, add each capability that the trainer holds. With a webhook, none may be DAC_OVERRIDE.
securityContext: {}
# A CPU limit would stretch ticks, so there is none. But with a sidecar, a Guaranteed pod stays Guaranteed only if
# requests and limits are equal here, for CPU too.
resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 512Mi

# The rest of the pod, in node and exec mode.
# Set this to `nvidia` where that is not the nodes' default runtime.
runtimeClassName: ""
priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# Unset means none in exec mode. In node mode it means nvidia.com/gpu, amd.com/gpu, google.com/tpu,
# aws.amazon.com/neuron and habana.ai/gaudi. A list replaces these.
tolerations: null
podLabels: {}
podAnnotations: {}

# podMonitor and prometheusRule need the Prometheus Operator. Give them the labels that it selects by:
# for kube-prometheus-stack, `release` with the name of its release.
podMonitor:
  # -- Have the Prometheus Operator scrape the pods.
  # It uses honorLabels, and the job name poll-pipeline.
  enabled: false
  labels: {}
  # Keep this at 1m or less, or a gang's members may alert beside their gang.
  interval: 30s
prometheusRule:
  # -- Install the alerts, once for each Prometheus.
  enabled: false
  labels: {}
  # -- Where you publish `docs/alerts.md`.
  # Each alert's `runbook` and `runbook_url` then link to its section there.
  runbookUrl: ""
dashboard:
  # -- Install the Grafana dashboard.
  # It is a ConfigMap for Grafana's dashboard sidecar.
  enabled: false
  labels:
    grafana_dashboard: "1"
networkPolicy:
  # -- Admit only the release's pods and `networkPolicy.from`.
  # Not for sidecar mode.
  enabled: false
  # Who else may read metrics and verdicts, as NetworkPolicy peers. List Prometheus here.
  from: []
