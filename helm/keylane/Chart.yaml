apiVersion: v2
name: keylane
description: Runs AI agents and plain functions on Kafka events.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
