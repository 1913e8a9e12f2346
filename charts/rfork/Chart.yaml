apiVersion: v2
name: rfork
description: vLLM replicas that start from each other's memory, with a planner and warm seeds
version: "0.2.0"
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
