# A small model for a cluster with no GPU. The engine fits its threads and cache to these limits.
apiVersion: breakeven.dev/v1alpha1
kind: ServedModel
metadata:
  name: smollm
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  gpus: 0
  resources:
    requests: {cpu: 1}
    limits: {cpu: 2, memory: 3Gi}
