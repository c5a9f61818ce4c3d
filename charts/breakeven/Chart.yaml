apiVersion: v2
name: breakeven
description: LLM serving that measures whether prefix caching pays, and turns it on or off.
type: application
version: 0.2.0
appVersion: 0.2.0
# A preStop hook can sleep without a shell from 1.30 on.
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, prefix-caching, operator]
