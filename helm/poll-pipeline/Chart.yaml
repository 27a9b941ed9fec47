apiVersion: v2
name: poll-pipeline
description: A liveness watchdog for ML training pods, which tells a wedged transfer from a working job
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [monitoring, liveness, training, gpu, prometheus]
