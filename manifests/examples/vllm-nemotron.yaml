# A Nemotron hybrid on stock vLLM. Its cache blocks are about a thousand tokens long, so short
# shared prefixes never hit, and caching may well cost more than it saves.
apiVersion: breakeven.dev/v1alpha1
kind: ServedModel
metadata:
  name: nemotron
spec:
  model: nvidia/NVIDIA-Nemotron-Nano-9B-v2
  runtime: VLLM
  image: vllm/vllm-openai:v0.36.0
  replicas: 2  # a toggle can then restart them one at a time, with no spare GPU
  vllm:
    args: [--mamba-ssm-cache-dtype=float32]
  engine:
    maxModelLen: 32768
    maxNumSeqs: 64  # each running request holds a recurrent state
  modelVolume: {claimName: models}  # as in gpu.yaml
  resources:
    requests: {cpu: 4, memory: 32Gi}
    limits: {memory: 32Gi}
