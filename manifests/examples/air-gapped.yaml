# A cluster that reaches neither the Hub nor a public registry. The claim `models` holds the folder
# `qwen3-8b`, with the config, tokenizer and safetensors. Engines and routers both read it.
apiVersion: breakeven.dev/v1alpha1
kind: ServedModel
metadata:
  name: qwen3-8b
spec:
  model: /models/qwen3-8b
  modelVolume: {claimName: models}
  imagePullSecrets:
    - name: registry
  # Pinned images do not follow the operator's upgrades.
  image: registry.example.com/ml/breakeven-engine:0.2.0
  router:
    image: registry.example.com/ml/breakeven:0.2.0
  apiKeysSecret: tenants
  podTemplate:
    spec:
      priorityClassName: inference  # one of your own PriorityClasses
