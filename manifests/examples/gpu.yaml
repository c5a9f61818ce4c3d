# A gated model on two engines with a GPU each, as a team would run it. First:
#   kubectl create secret generic hub --from-literal=token=hf_...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  accessModes: [ReadWriteMany]  # engines on several nodes share it
  resources:
    requests:
      storage: 100Gi
---
apiVersion: breakeven.dev/v1alpha1
kind: ServedModel
metadata:
  name: llama
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  revision: main  # a commit hash keeps every pod on the same files
  servedNames: [meta-llama/Llama-3.1-8B-Instruct]
  replicas: 2
  hub:
    tokenSecret: {name: hub}
  modelVolume: {claimName: models}
  resources:
    requests: {cpu: 4, memory: 24Gi}
    limits: {memory: 24Gi}
  engine:
    maxModelLen: 32768
