# A 4-bit 72B model on stock vLLM, each replica split over two GPUs. Keep two more free for the
# benchmark that measures the tax, or set caching.tax.
apiVersion: breakeven.dev/v1alpha1
kind: ServedModel
metadata:
  name: qwen-72b
spec:
  model: Qwen/Qwen2.5-72B-Instruct-AWQ  # vLLM reads the quantization from its config
  runtime: VLLM
  image: vllm/vllm-openai:v0.36.0
  replicas: 2
  gpus: 2  # becomes --tensor-parallel-size=2
  vllm:
    args: [--enable-auto-tool-choice, --tool-call-parser=hermes]
  engine:
    maxModelLen: 32768
  modelVolume: {claimName: models}  # as in gpu.yaml
  resources:
    requests: {cpu: 8, memory: 64Gi}
    limits: {memory: 64Gi}
