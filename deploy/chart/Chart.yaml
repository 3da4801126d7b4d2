apiVersion: v2
name: settle
description: The consumers and the outbox relays of one Settle service
type: application
version: 0.2.0
kubeVersion: ">=1.27.0-0"
