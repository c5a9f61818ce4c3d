# Measures the caching tax and benefit of the ServedModel `llama`. It needs one spare GPU.
apiVersion: breakeven.dev/v1alpha1
kind: CacheBenchmark
metadata:
  name: llama-long-prompts
spec:
  servedModel: llama
  promptTokens: 8192
  outputTokens: 256
  concurrency: [1, 8, 32]
