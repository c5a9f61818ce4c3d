# What `make run` serves. The window and dwell time are far below their defaults of 5m and 10m, so
# that you can watch caching turn off and on within a minute.
apiVersion: breakeven.dev/v1alpha1
kind: ServedModel
metadata:
  name: smollm
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 2
  caching:
    mode: Auto
    window: 15s
    minDwell: 15s
  engine:
    kvCacheTokens: 32768 # small enough for a laptop, or for a GPU that is in use
