apiVersion: v2
name: meshgate
description: The meshgate coordinator, which forms multi-node ML jobs, and its dashboard
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
