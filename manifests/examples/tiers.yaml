# All three cache tiers, and a pinned system prompt. It needs a Valkey or Redis server, and:
#   kubectl create secret generic valkey --from-literal=password=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: prefix-cache
spec:
  accessModes: [ReadWriteMany]  # the engines share it, as do old and new ones in a rollout
  resources:
    requests:
      storage: 550Gi
---
apiVersion: breakeven.dev/v1alpha1
kind: ServedModel
metadata:
  name: support
spec:
  model: Qwen/Qwen3-8B
  replicas: 2
  engine:
    hostCacheSize: 64Gi  # added to the memory below
    diskCachePath: /cache
    diskCacheSize: 500Gi
    sharedCacheUrl: redis://valkey:6379
  diskCacheVolume: {claimName: prefix-cache}
  sharedCacheSecret: {name: valkey}
  pinnedPrefixes:
    # Exactly as clients send it: `|-` adds no line break at the end.
    - |-
      You are the support assistant of a furniture shop.
      Answer in the customer's language, and never promise a delivery date.
  resources:
    requests: {cpu: 4, memory: 24Gi}
    limits: {memory: 24Gi}
