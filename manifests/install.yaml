# Written by `make generate`. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: breakeven
---
# Source: breakeven/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: breakeven-operator
  namespace: "breakeven"
  labels:
    app.kubernetes.io/name: breakeven
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "breakeven"
---
# Source: breakeven/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: servedmodels.breakeven.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: breakeven.dev
  scope: Namespaced
  names:
    kind: ServedModel
    plural: servedmodels
    singular: servedmodel
    categories:
    - breakeven
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Engines
      type: string
      jsonPath: .status.columns.engines
    - name: Caching
      type: string
      jsonPath: .status.columns.caching
    - name: Hit rate
      type: string
      jsonPath: .status.columns.hitRate
    - name: Tax
      type: string
      jsonPath: .status.columns.tax
    - name: Break-even
      type: string
      jsonPath: .status.columns.breakEven
    - name: Health
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].reason
    - name: Decision
      type: string
      jsonPath: .status.caching.reason
      priority: 1
    - name: Model
      type: string
      jsonPath: .spec.model
      priority: 1
    - name: Endpoint
      type: string
      jsonPath: .status.endpoint
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A model, served by engines behind a prefix-aware router.
        required:
        - spec
        properties:
          apiVersion:
            type: string
            description: '`breakeven.dev/v1alpha1`.'
          kind:
            type: string
            description: '`ServedModel`.'
          metadata:
            type: object
          spec:
            description: What to serve, and how. Its pod settings are for the engines, whose container
              is `engine`.
            properties:
              image:
                maxLength: 512
                pattern: ^\S+$
                type: string
                description: The container image. By default the operator's choice, which follows its
                  upgrades.
              resources:
                description: What a pod needs and may use, as in a container's `resources`.
                properties:
                  requests:
                    description: 'What the scheduler sets aside, such as `cpu: 4` or `memory: 16Gi`.'
                    maxProperties: 16
                    type: object
                    additionalProperties:
                      maxLength: 32
                      minimum: 0
                      pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                      x-kubernetes-int-or-string: true
                  limits:
                    description: The most that the pod may use.
                    maxProperties: 16
                    type: object
                    additionalProperties:
                      maxLength: 32
                      minimum: 0
                      pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                      x-kubernetes-int-or-string: true
                type: object
                x-kubernetes-validations: &id001
                - message: a request may not be above its limit
                  rule: '!has(self.requests) || !has(self.limits) || self.requests.all(name, !(name in
                    self.limits) || !quantity(string(self.requests[name])).isGreaterThan(quantity(string(self.limits[name]))))'
              nodeSelector:
                description: Labels that a pod's node must have.
                type: object
                additionalProperties:
                  type: string
              tolerations:
                description: Node taints that the pods put up with.
                items:
                  description: A node taint that pods put up with.
                  properties:
                    key:
                      type: string
                      description: The taint's key. With none, and `Exists`, every taint matches.
                    operator:
                      enum: &id002
                      - Equal
                      - Exists
                      type: string
                      description: '`Equal`, the default, also compares `value`.'
                    value:
                      type: string
                      description: The taint's value.
                    effect:
                      enum: &id003
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                      description: The effect to put up with. By default, all.
                    tolerationSeconds:
                      type: integer
                      description: How long a pod stays on a node after a `NoExecute` taint appears.
                  type: object
                  x-kubernetes-validations: &id004
                  - message: a toleration needs a key, or operator Exists and no value
                    rule: 'has(self.operator) && self.operator == ''Exists'' ? !has(self.value) || self.value
                      == '''' : has(self.key) && self.key != '''''
                maxItems: 64
                type: array
              podTemplate:
                description: A patch for whatever has no field of its own.
                properties:
                  metadata:
                    description: Additions to the pods' metadata.
                    properties:
                      labels:
                        description: More labels. Breakeven's own cannot be changed.
                        type: object
                        additionalProperties:
                          type: string
                      annotations:
                        description: More annotations.
                        type: object
                        additionalProperties:
                          type: string
                    type: object
                  spec:
                    type: object
                    description: Part of a PodSpec. Objects merge, as do named items of lists. Other lists
                      are replaced.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              model:
                description: A Hugging Face Hub id, or the path of a folder with the config and safetensors.
                maxLength: 1024
                minLength: 1
                type: string
              revision:
                maxLength: 256
                minLength: 1
                type: string
                description: The Hub branch, tag or commit to load.
              servedNames:
                description: Other names that clients may put in `model`, beside the resource's own.
                items:
                  maxLength: 256
                  minLength: 1
                  type: string
                maxItems: 32
                type: array
              replicas:
                description: How many engines run.
                maximum: 1024
                minimum: 0
                type: integer
                default: 1
              runtime:
                description: 'The engine that runs the model: Breakeven''s own, or stock vLLM behind an
                  adapter.'
                enum:
                - Breakeven
                - VLLM
                type: string
                default: Breakeven
              vllm:
                description: 'Settings for `runtime: VLLM`. `image` names vLLM''s image.'
                properties:
                  args:
                    description: More arguments for `vllm serve`, such as `--quantization=awq`.
                    items:
                      maxLength: 2048
                      type: string
                    maxItems: 64
                    type: array
                type: object
                x-kubernetes-validations:
                - message: 'args may not hold --host, --port, --uds, --root-path, --https, --ssl-keyfile,
                    --ssl-certfile, --ssl-ca-certs, --grpc, --grpc-port: vLLM listens on loopback, behind
                    the adapter'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(host|port|uds|root[-_]path|https|ssl[-_]keyfile|ssl[-_]certfile|ssl[-_]ca[-_]certs|grpc|grpc[-_]port)([=.]|$)''))'
                - message: 'args may not hold --api-key: the router checks the keys'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(api[-_]key)([=.]|$)''))'
                - message: 'args may not hold --enable-prefix-caching, --no-enable-prefix-caching: spec.caching.mode
                    sets it'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(enable[-_]prefix[-_]caching|no[-_]enable[-_]prefix[-_]caching)([=.]|$)''))'
                - message: 'args may not hold --model, --revision, --served-model-name: spec.model, spec.revision
                    and spec.servedNames set it'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(model|revision|served[-_]model[-_]name)([=.]|$)''))'
                - message: 'args may not hold --shutdown-timeout: spec.drainTimeout sets it'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(shutdown[-_]timeout)([=.]|$)''))'
                - message: 'args may not hold --kv-events-config, --disable-log-stats, --no-enable-prompt-tokens-details:
                    the adapter needs vLLM''s events, metrics and usage'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(kv[-_]events[-_]config|disable[-_]log[-_]stats|no[-_]enable[-_]prompt[-_]tokens[-_]details)([=.]|$)''))'
                - message: 'args may not hold --trust-remote-code: it runs code from the model''s repository'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(trust[-_]remote[-_]code)([=.]|$)''))'
                - message: 'args may not hold --config: a file''s arguments cannot be checked; list them
                    here'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(config)([=.]|$)''))'
                - message: 'args may not hold --help, --headless: vLLM would not serve'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(help|headless)([=.]|$)''))'
                - message: 'args may not hold --nnodes, --node-rank, --master-addr, --data-parallel-rank,
                    --data-parallel-start-rank, --data-parallel-address, --data-parallel-hybrid-lb, --data-parallel-external-lb,
                    --data-parallel-multi-port-external-lb: a replica is one pod, with all of its ranks'
                  rule: '!has(self.args) || !self.args.exists(a, a.matches(''^--(nnodes|node[-_]rank|master[-_]addr|data[-_]parallel[-_]rank|data[-_]parallel[-_]start[-_]rank|data[-_]parallel[-_]address|data[-_]parallel[-_]hybrid[-_]lb|data[-_]parallel[-_]external[-_]lb|data[-_]parallel[-_]multi[-_]port[-_]external[-_]lb)([=.]|$)''))'
              caching:
                description: When the model's engines cache prefixes.
                properties:
                  mode:
                    description: '`Auto` follows the measurements. The others are fixed, and report what
                      it would do.'
                    enum:
                    - Auto
                    - Always
                    - Never
                    type: string
                    default: Auto
                  objective:
                    description: 'What caching must improve: total work, or time to first token.'
                    enum:
                    - Throughput
                    - TTFT
                    type: string
                    default: Throughput
                  window:
                    description: How much recent traffic a decision looks at.
                    maxLength: 32
                    pattern: ^([0-9]{1,6}(ms|s|m|h))+$
                    type: string
                    default: 5m
                  minDwell:
                    description: The least time on before caching may turn off.
                    maxLength: 32
                    pattern: ^([0-9]{1,6}(ms|s|m|h))+$
                    type: string
                    default: 10m
                  tax:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The objective's tax as measured elsewhere, such as `0.11`. It replaces
                      any measured here.
                  benchmark:
                    description: Whether the operator starts CacheBenchmarks itself, to measure vLLM's
                      tax.
                    enum:
                    - Auto
                    - Never
                    type: string
                    default: Auto
                  benchmarkDeadline:
                    description: How long each of those may take.
                    maxLength: 32
                    pattern: ^([0-9]{1,6}(ms|s|m|h))+$
                    type: string
                    default: 2h
                type: object
                default: {}
              engine:
                description: How an engine runs its model.
                properties:
                  dtype:
                    description: The type of the weights. `auto` is bfloat16 where the hardware is fast
                      at it.
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                    default: auto
                  kvCacheDtype:
                    description: The type of cached keys and values. `auto` is `dtype`; `fp8` holds twice
                      as many.
                    enum:
                    - auto
                    - fp8
                    type: string
                    default: auto
                  loadFormat:
                    description: '`dummy` makes random weights from the config alone, for benchmarks.'
                    enum:
                    - auto
                    - dummy
                    type: string
                    default: auto
                  maxModelLen:
                    minimum: 2
                    type: integer
                    description: The most tokens in a prompt and its reply. By default, what the model
                      and memory allow.
                  maxNumSeqs:
                    description: The most requests that run at once.
                    maximum: 4096
                    minimum: 1
                    type: integer
                    default: 256
                  maxNumBatchedTokens:
                    maximum: 131072
                    minimum: 1
                    type: integer
                    description: The most tokens in one step. By default 8192 on a GPU and 1024 on a CPU.
                  blockSize:
                    description: Tokens per cache block. A hit is a whole number of blocks.
                    enum:
                    - 16
                    - 32
                    - 64
                    - 128
                    type: integer
                    default: 16
                  gpuMemoryUtilization:
                    description: The share of the GPU's memory that the engine may use in all.
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                    default: 0.9
                  kvCacheTokens:
                    minimum: 16
                    type: integer
                    description: The cache's usable capacity in tokens. By default it is sized from free
                      memory.
                  hostCacheSize:
                    pattern: ^[0-9]{1,15}(\.[0-9]{1,6})?([KMGT]i|[kMGT])?$
                    type: string
                    description: Host memory for what the device's cache evicts, such as `64Gi`. By default,
                      none.
                  diskCachePath:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A folder for a cache that outlives the engine. Engines may share one.
                      By default, none.
                  diskCacheSize:
                    description: The most that the folder may hold.
                    pattern: ^[0-9]{1,15}(\.[0-9]{1,6})?([KMGT]i|[kMGT])?$
                    type: string
                    default: 32Gi
                  sharedCacheUrl:
                    maxLength: 512
                    pattern: ^rediss?://([^:@/?\s]+@)?[^@/?\s]+(/[0-9]*)?$
                    type: string
                    description: 'A Valkey or Redis server for all replicas: `redis[s]://[USER@]HOST[:PORT][/DB]`.'
                type: object
                default: {}
              pinnedPrefixes:
                description: System prompts that each engine computes before it is ready, and never evicts.
                items:
                  maxLength: 200000
                  minLength: 1
                  type: string
                maxItems: 16
                type: array
              diskCacheVolume:
                description: Turns the disk tier on, with a volume that outlives pods, at `engine.diskCachePath`.
                properties:
                  claimName:
                    description: A PersistentVolumeClaim in the same namespace, which every node with
                      an engine can mount.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - claimName
                type: object
              sharedCacheSecret:
                description: The password of `engine.sharedCacheUrl`'s server.
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                  key:
                    description: The entry's key.
                    maxLength: 253
                    pattern: ^[-._a-zA-Z0-9]+$
                    type: string
                    default: password
                required:
                - name
                type: object
              paused:
                description: Freezes toggles, benchmarks and rollouts. Serving, measuring and scaling
                  go on.
                type: boolean
                default: false
              gpus:
                description: '`nvidia.com/gpu` per engine: 0 for a CPU or a device in `resources`; above
                  1 for vLLM.'
                maximum: 64
                minimum: 0
                type: integer
                default: 1
              router:
                description: The routers in front of the engines. Their container is named `router`.
                properties:
                  image:
                    maxLength: 512
                    pattern: ^\S+$
                    type: string
                    description: The container image. By default the operator's choice, which follows
                      its upgrades.
                  resources:
                    description: What a pod needs and may use, as in a container's `resources`.
                    properties:
                      requests:
                        description: 'What the scheduler sets aside, such as `cpu: 4` or `memory: 16Gi`.'
                        maxProperties: 16
                        type: object
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                      limits:
                        description: The most that the pod may use.
                        maxProperties: 16
                        type: object
                        additionalProperties:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          x-kubernetes-int-or-string: true
                    type: object
                    x-kubernetes-validations: *id001
                  nodeSelector:
                    description: Labels that a pod's node must have.
                    type: object
                    additionalProperties:
                      type: string
                  tolerations:
                    description: Node taints that the pods put up with.
                    items:
                      description: A node taint that pods put up with.
                      properties:
                        key:
                          type: string
                          description: The taint's key. With none, and `Exists`, every taint matches.
                        operator:
                          enum: *id002
                          type: string
                          description: '`Equal`, the default, also compares `value`.'
                        value:
                          type: string
                          description: The taint's value.
                        effect:
                          enum: *id003
                          type: string
                          description: The effect to put up with. By default, all.
                        tolerationSeconds:
                          type: integer
                          description: How long a pod stays on a node after a `NoExecute` taint appears.
                      type: object
                      x-kubernetes-validations: *id004
                    maxItems: 64
                    type: array
                  podTemplate:
                    description: A patch for whatever has no field of its own.
                    properties:
                      metadata:
                        description: Additions to the pods' metadata.
                        properties:
                          labels:
                            description: More labels. Breakeven's own cannot be changed.
                            type: object
                            additionalProperties:
                              type: string
                          annotations:
                            description: More annotations.
                            type: object
                            additionalProperties:
                              type: string
                        type: object
                      spec:
                        type: object
                        description: Part of a PodSpec. Objects merge, as do named items of lists. Other
                          lists are replaced.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                  replicas:
                    description: How many routers run. They spread over nodes where they can.
                    maximum: 64
                    minimum: 1
                    type: integer
                    default: 2
                  maxQueued:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: How many requests may wait in a router, for each ready engine. More are
                      answered with 429.
                type: object
                default: {}
              hub:
                description: How engines and routers reach the Hugging Face Hub.
                properties:
                  tokenSecret:
                    description: The access token, for gated and private models.
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        description: The entry's key.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                        default: token
                    required:
                    - name
                    type: object
                  endpoint:
                    maxLength: 512
                    pattern: ^https?://\S+$
                    type: string
                    description: The URL of a mirror to use in place of huggingface.co.
                  offline:
                    description: 'Never contact the Hub: load the copy in `modelVolume`''s `huggingface`
                      folder.'
                    type: boolean
                    default: false
                type: object
                default: {}
              modelVolume:
                description: A volume at `/models`. It holds downloads, or the folder that `model` names.
                properties:
                  claimName:
                    description: A PersistentVolumeClaim in the same namespace, which every node with
                      a pod can mount.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                required:
                - claimName
                type: object
              imagePullSecrets:
                description: Credentials for a private registry, for engines and routers.
                items:
                  description: A Secret in the same namespace.
                  properties:
                    name:
                      description: The Secret's name.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 16
                type: array
              apiKeysSecret:
                maxLength: 253
                pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                type: string
                description: An existing Secret with one entry per tenant. By default `NAME-api-keys`
                  is generated.
              rollout:
                description: With no room for an extra engine, `Auto` stops an old one first, and `Surge`
                  waits.
                enum:
                - Auto
                - Surge
                type: string
                default: Auto
              startupTimeout:
                description: How long an engine may take to download and load the model before it is restarted.
                maxLength: 32
                pattern: ^([0-9]{1,6}(ms|s|m|h))+$
                type: string
                default: 1h
              drainTimeout:
                description: How long open requests may take to finish when a pod stops.
                maxLength: 32
                pattern: ^([0-9]{1,6}(ms|s|m|h))+$
                type: string
                default: 5m
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: hub.offline needs a modelVolume that holds the model
              rule: '!self.hub.offline || has(self.modelVolume) || self.model.startsWith(''/'')'
            - message: startupTimeout must be above 0s, or no engine could ever load
              rule: duration(self.startupTimeout) > duration('0s')
            - message: 'vllm needs runtime: VLLM'
              rule: self.runtime == 'VLLM' || !has(self.vllm)
            - message: 'pinnedPrefixes needs runtime: Breakeven: vLLM cannot keep a prefix from being
                evicted'
              rule: self.runtime == 'Breakeven' || !has(self.pinnedPrefixes)
            - message: 'engine.kvCacheTokens needs runtime: Breakeven: give vLLM --kv-cache-memory-bytes
                in vllm.args'
              rule: self.runtime == 'Breakeven' || !has(self.engine.kvCacheTokens)
            - message: 'engine.hostCacheSize needs runtime: Breakeven: give vLLM --kv-offloading-size
                in vllm.args'
              rule: self.runtime == 'Breakeven' || !has(self.engine.hostCacheSize)
            - message: 'engine.diskCachePath needs runtime: Breakeven'
              rule: self.runtime == 'Breakeven' || !has(self.engine.diskCachePath)
            - message: 'engine.diskCacheSize needs runtime: Breakeven'
              rule: self.runtime == 'Breakeven' || !has(self.engine.diskCacheSize) || self.engine.diskCacheSize
                == '32Gi'
            - message: 'engine.sharedCacheUrl needs runtime: Breakeven'
              rule: self.runtime == 'Breakeven' || !has(self.engine.sharedCacheUrl)
            - message: 'diskCacheVolume needs runtime: Breakeven'
              rule: self.runtime == 'Breakeven' || !has(self.diskCacheVolume)
            - message: 'sharedCacheSecret needs runtime: Breakeven'
              rule: self.runtime == 'Breakeven' || !has(self.sharedCacheSecret)
            - message: 'gpus above 1 needs runtime: VLLM, since Breakeven''s engine runs on one GPU'
              rule: self.runtime == 'VLLM' || self.gpus <= 1
            - message: 'with runtime: VLLM a path needs a modelVolume: routers cannot read vLLM''s image'
              rule: self.runtime != 'VLLM' || !self.model.startsWith('/') || has(self.modelVolume) ||
                has(self.podTemplate)
            - message: engine.diskCachePath needs a diskCacheVolume, or a volume from podTemplate
              rule: '!has(self.engine.diskCachePath) || has(self.diskCacheVolume) || has(self.podTemplate)'
            - message: sharedCacheSecret needs engine.sharedCacheUrl
              rule: '!has(self.sharedCacheSecret) || has(self.engine.sharedCacheUrl)'
            - message: pinnedPrefixes may take 200,000 bytes in all
              rule: '!has(self.pinnedPrefixes) || self.pinnedPrefixes.map(text, size(bytes(text))).sum()
                <= 200000'
          status:
            description: What Breakeven last saw.
            properties:
              observedGeneration:
                type: integer
                description: The `metadata.generation` that this status describes.
              endpoint:
                type: string
                description: The base URL for OpenAI clients.
              readyReplicas:
                description: How many engines are ready.
                type: integer
              caching:
                description: The caching decision, and the measurements behind it.
                properties:
                  enabled:
                    description: Whether the engines cache.
                    type: boolean
                  recommended:
                    description: What `Auto` would do.
                    type: boolean
                  reason:
                    description: Why, in one word.
                    type: string
                  message:
                    description: Why, with the numbers.
                    type: string
                  hitRate:
                    type: number
                    description: The share of the window's prompt tokens that hit, or would hit if caching
                      were on.
                  tax:
                    type: number
                    description: The extra time that the same work takes with caching on and no hits.
                  breakEvenHitRate:
                    type: number
                    description: The hit rate above which caching pays.
                  lastTransitionTime:
                    description: When `enabled` last changed.
                    format: date-time
                    type: string
                  misses:
                    description: Where the traffic's reuse went. Every figure is a share of all prompt
                      tokens.
                    properties:
                      reuse:
                        description: What repeats an earlier prompt of its tenant. The next five add up
                          to it.
                        type: number
                      delivered:
                        description: What the engines really hit.
                        type: number
                      evicted:
                        description: What a larger cache would have hit.
                        type: number
                      otherEngine:
                        description: What was cached, but on another engine than the one that got the
                          request.
                        type: number
                      noCheckpoint:
                        description: What a hybrid model had the KV for, but no recurrent state.
                        type: number
                      cachingOff:
                        description: What would have hit if caching had been on.
                        type: number
                      otherTenant:
                        description: What repeats only another tenant's prompt. Tenants never share a
                          cache.
                        type: number
                      faults:
                        description: Prompts that break their own prefix, the costliest first.
                        items:
                          description: One way in which prompts break their own prefix.
                          properties:
                            kind:
                              description: Such as `Timestamp`, `Identifier`, `ReorderedTools` or `Whitespace`.
                              type: string
                            place:
                              description: Where in the request it most often is.
                              type: string
                            lost:
                              description: The share of all prompt tokens that would hit without it.
                              type: number
                            problem:
                              description: What happens, in words.
                              type: string
                            fix:
                              description: What to change.
                              type: string
                          required:
                          - kind
                          - place
                          - lost
                          - problem
                          - fix
                          type: object
                        type: array
                    required:
                    - reuse
                    - delivered
                    - evicted
                    - otherEngine
                    - noCheckpoint
                    - cachingOff
                    - otherTenant
                    type: object
                  sizeAdvice:
                    description: A larger host cache that would clearly raise the hit rate.
                    properties:
                      hostCacheSize:
                        description: What to set `engine.hostCacheSize` to. Each engine takes that much
                          memory.
                        type: string
                      hitRate:
                        description: The hit rate that recent traffic would have had with it.
                        type: number
                      currentHitRate:
                        description: The hit rate that the same traffic has with the present caches.
                        type: number
                      message:
                        description: The same in words.
                        type: string
                    required:
                    - hostCacheSize
                    - hitRate
                    - currentHitRate
                    - message
                    type: object
                  restart:
                    description: The latest toggle of engines that must restart for it, unless that has
                      succeeded.
                    properties:
                      phase:
                        description: '`RolledBack`: the new engines did not get ready, so the old mode
                          is back.'
                        enum:
                        - Rolling
                        - RolledBack
                        type: string
                      time:
                        format: date-time
                        type: string
                        description: When it last made progress, or was rolled back. It is left out during
                          a pause.
                      ready:
                        description: The most engines that have been ready in the new mode.
                        type: integer
                      message:
                        type: string
                        description: Why it was rolled back.
                    required:
                    - phase
                    type: object
                required:
                - enabled
                - recommended
                - reason
                - message
                - lastTransitionTime
                type: object
              conditions:
                description: Standard conditions, `Ready` among them.
                items:
                  description: One aspect of the resource's state, in Kubernetes' standard form.
                  properties:
                    type:
                      description: The aspect, such as `Ready`.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in full.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              replicas:
                type: integer
                description: How many engine pods exist.
              selector:
                type: string
                description: The label selector of the engine pods, for autoscalers.
              apiKeysSecret:
                type: string
                description: The Secret that holds the API keys.
              toggles:
                items:
                  description: One change of the caching mode.
                  properties:
                    time:
                      description: When it was decided.
                      format: date-time
                      type: string
                    enabled:
                      description: The new mode.
                      type: boolean
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, with the numbers.
                      type: string
                  required:
                  - time
                  - enabled
                  - reason
                  - message
                  type: object
                type: array
                description: The last ten changes of the caching mode, oldest first.
              columns:
                description: The same figures as `kubectl get` prints them.
                properties:
                  engines:
                    type: string
                    description: Ready engines, out of those asked for.
                  caching:
                    type: string
                    description: '`On` or `Off`.'
                  hitRate:
                    type: string
                    description: The hit rate, in percent.
                  tax:
                    type: string
                    description: The tax, in percent.
                  breakEven:
                    type: string
                    description: The break-even hit rate, in percent.
                type: object
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.size() <= 56 && self.metadata.name.matches('^[a-z]')
          message: metadata.name must start with a letter and have at most 56 characters
---
# Source: breakeven/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cachebenchmarks.breakeven.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: breakeven.dev
  scope: Namespaced
  names:
    kind: CacheBenchmark
    plural: cachebenchmarks
    singular: cachebenchmark
    categories:
    - breakeven
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.servedModel
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Message
      type: string
      jsonPath: .status.message
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: Measures a ServedModel's caching tax and benefit on an engine of its own.
        required:
        - spec
        properties:
          apiVersion:
            type: string
            description: '`breakeven.dev/v1alpha1`.'
          kind:
            type: string
            description: '`CacheBenchmark`.'
          metadata:
            type: object
          spec:
            description: Which model to measure, and the shape of the traffic. It cannot be changed.
            properties:
              promptTokens:
                description: The length of each prompt.
                maximum: 1048576
                minimum: 32
                type: integer
                default: 1024
              outputTokens:
                description: The length of each reply.
                maximum: 65536
                minimum: 1
                type: integer
                default: 32
              sharedTokens:
                maximum: 1048576
                minimum: 1
                type: integer
                description: How much of each prompt is shared in the arm with reuse. By default, seven
                  eighths.
              concurrency:
                description: How many requests run at once. Each value gets its own result.
                items:
                  maximum: 4096
                  minimum: 1
                  type: integer
                maxItems: 6
                minItems: 1
                type: array
                default:
                - 1
                - 8
              requestsPerStream:
                description: How many requests each stream sends in each arm of a round.
                maximum: 1000
                minimum: 1
                type: integer
                default: 1
              rounds:
                description: How many times the arms are compared. Four times as many halve the intervals.
                maximum: 1000
                minimum: 3
                type: integer
                default: 6
              servedModel:
                description: The ServedModel, in the same namespace, whose engine settings and resources
                  to use.
                maxLength: 253
                pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                type: string
              deadline:
                description: How long the Job may take, waiting for a GPU included.
                maxLength: 32
                pattern: ^([0-9]{1,6}(ms|s|m|h))+$
                type: string
                default: 2h
            required:
            - servedModel
            type: object
            x-kubernetes-validations:
            - message: 'a CacheBenchmark runs once: create another to change it'
              rule: self == oldSelf
            - message: sharedTokens must be below promptTokens
              rule: '!has(self.sharedTokens) || self.sharedTokens < self.promptTokens'
          status:
            description: How far the run has come, and what it found.
            properties:
              phase:
                enum:
                - Waiting
                - Running
                - Succeeded
                - Failed
                type: string
                description: The last two are final.
              message:
                type: string
                description: What it waits for, why it failed, or the result in a sentence.
              completionTime:
                format: date-time
                type: string
                description: When it ended.
              result:
                description: What caching costs and saves.
                properties:
                  version:
                    description: The version of this format.
                    type: integer
                  device:
                    description: The hardware and number type that ran the model.
                    type: string
                  message:
                    description: The result at the highest concurrency, in a sentence.
                    type: string
                  results:
                    description: One for each concurrency.
                    items:
                      description: The result at one concurrency.
                      properties:
                        concurrency:
                          description: How many requests ran at once.
                          type: integer
                        hitRate:
                          description: The share of prompt tokens that hit in the arm with reuse.
                          type: number
                        throughput:
                          description: On the time that all the work took.
                          properties:
                            tax:
                              description: The extra time with caching on and no hits, as a share of the
                                time with it off.
                              properties:
                                value:
                                  description: The estimate.
                                  type: number
                                low:
                                  description: The lower end.
                                  type: number
                                high:
                                  type: number
                                  description: The upper end. It is left out if there is none.
                              required: &id001
                              - value
                              - low
                              type: object
                            benefit:
                              description: The share of the time with caching on that the hits save.
                              properties:
                                value:
                                  description: The estimate.
                                  type: number
                                low:
                                  description: The lower end.
                                  type: number
                                high:
                                  type: number
                                  description: The upper end. It is left out if there is none.
                              required: *id001
                              type: object
                            breakEvenHitRate:
                              description: The hit rate above which caching pays. It is left out if hits
                                showed no benefit.
                              properties:
                                value:
                                  description: The estimate.
                                  type: number
                                low:
                                  description: The lower end.
                                  type: number
                                high:
                                  type: number
                                  description: The upper end. It is left out if there is none.
                              required: *id001
                              type: object
                            verdict:
                              description: '`ControlFailed`: two arms with caching off differed, so something
                                else moved the times.'
                              enum: &id002
                              - TaxMeasured
                              - TaxWithinNoise
                              - ControlFailed
                              type: string
                          required: &id003
                          - tax
                          - benefit
                          - verdict
                          type: object
                        ttft:
                          description: On the mean time to first token.
                          properties:
                            tax:
                              description: The extra time with caching on and no hits, as a share of the
                                time with it off.
                              properties:
                                value:
                                  description: The estimate.
                                  type: number
                                low:
                                  description: The lower end.
                                  type: number
                                high:
                                  type: number
                                  description: The upper end. It is left out if there is none.
                              required: *id001
                              type: object
                            benefit:
                              description: The share of the time with caching on that the hits save.
                              properties:
                                value:
                                  description: The estimate.
                                  type: number
                                low:
                                  description: The lower end.
                                  type: number
                                high:
                                  type: number
                                  description: The upper end. It is left out if there is none.
                              required: *id001
                              type: object
                            breakEvenHitRate:
                              description: The hit rate above which caching pays. It is left out if hits
                                showed no benefit.
                              properties:
                                value:
                                  description: The estimate.
                                  type: number
                                low:
                                  description: The lower end.
                                  type: number
                                high:
                                  type: number
                                  description: The upper end. It is left out if there is none.
                              required: *id001
                              type: object
                            verdict:
                              description: '`ControlFailed`: two arms with caching off differed, so something
                                else moved the times.'
                              enum: *id002
                              type: string
                          required: *id003
                          type: object
                      required:
                      - concurrency
                      - hitRate
                      - throughput
                      - ttft
                      type: object
                    type: array
                  cost:
                    description: 'The cost model with caching off: seconds of engine time per unit of
                      work.'
                    properties:
                      step:
                        description: Per step.
                        minimum: 0
                        type: number
                      prefill_token:
                        description: Per prompt token.
                        minimum: 0
                        type: number
                      prefill_pair:
                        description: Per pair of prompt tokens that attention visits.
                        minimum: 0
                        type: number
                      decode_token:
                        description: Per generated token.
                        minimum: 0
                        type: number
                      decode_pair:
                        description: Per token of context that a generated token attends to.
                        minimum: 0
                        type: number
                    required:
                    - step
                    - prefill_token
                    - prefill_pair
                    - decode_token
                    - decode_pair
                    type: object
                required:
                - device
                - message
                - results
                type: object
              setup:
                type: string
                description: A digest of the model, image and arguments. vLLM models with the same take
                  this tax.
              conditions:
                description: '`Complete` and `Failed`, as for a Job.'
                items:
                  description: One aspect of the resource's state, in Kubernetes' standard form.
                  properties:
                    type:
                      description: The aspect, such as `Ready`.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in full.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.size() <= 56 && self.metadata.name.matches('^[a-z]')
          message: metadata.name must start with a letter and have at most 56 characters


---
# Source: breakeven/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: breakeven-operator
  labels:
    app.kubernetes.io/name: breakeven
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "breakeven"
rules:
  - apiGroups: [breakeven.dev]
    resources: [servedmodels]
    verbs: [list, watch]
  - apiGroups: [breakeven.dev]
    resources: [servedmodels/status, cachebenchmarks/status]
    verbs: [patch]
  # Where owner references are policed, setting one takes `update` here and `delete` on the child.
  - apiGroups: [breakeven.dev]
    resources: [servedmodels/finalizers, cachebenchmarks/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: ["apps"]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: ["batch"]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: ["breakeven.dev"]
    resources: [cachebenchmarks]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: ["networking.k8s.io"]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: ["policy"]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: breakeven/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: breakeven-view
  labels:
    app.kubernetes.io/name: breakeven
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "breakeven"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [breakeven.dev]
    resources: [servedmodels, cachebenchmarks]
    verbs: [get, list, watch]
  - apiGroups: [breakeven.dev]
    resources: [servedmodels/scale]
    verbs: [get]
---
# Source: breakeven/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: breakeven-edit
  labels:
    app.kubernetes.io/name: breakeven
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "breakeven"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [breakeven.dev]
    resources: [servedmodels, cachebenchmarks]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [breakeven.dev]
    resources: [servedmodels/scale]
    verbs: [update, patch]

---
# Source: breakeven/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: breakeven-operator
  labels:
    app.kubernetes.io/name: breakeven
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "breakeven"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: breakeven-operator}
subjects:
  - {kind: ServiceAccount, name: breakeven-operator, namespace: "breakeven"}
---
# Source: breakeven/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: breakeven-operator-lease
  namespace: "breakeven"
  labels:
    app.kubernetes.io/name: breakeven
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "breakeven"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [breakeven-operator]
    verbs: [get, patch]
---
# Source: breakeven/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: breakeven-operator-lease
  namespace: "breakeven"
  labels:
    app.kubernetes.io/name: breakeven
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "breakeven"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: breakeven-operator-lease}
subjects:
  - {kind: ServiceAccount, name: breakeven-operator, namespace: "breakeven"}

---
# Source: breakeven/templates/operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: breakeven-operator
  namespace: "breakeven"
  labels:
    app.kubernetes.io/name: breakeven
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "breakeven"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: breakeven
      app.kubernetes.io/component: operator
      app.kubernetes.io/instance: "breakeven"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: breakeven
        app.kubernetes.io/component: operator
        app.kubernetes.io/instance: "breakeven"
    spec:
      serviceAccountName: breakeven-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: "breakeven:0.2.0"
          args:
            - operator
            - --engine-image=breakeven-engine:0.2.0
            - --router-image=breakeven:0.2.0
            - --lease-name=breakeven-operator
            - --host=$(POD_IP)
            - --port=8080
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: http
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 256Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: breakeven
              app.kubernetes.io/component: operator
              app.kubernetes.io/instance: "breakeven"
