image:
  # Where `make images` pushed `breakeven` and `breakeven-engine`, such as registry.example.com/ml.
  # Leave it empty for images that were loaded onto the nodes.
  registry: ""
  # By default, the chart's appVersion.
  tag: ""
# For the operator's own image. A ServedModel has spec.imagePullSecrets.
imagePullSecrets: []

# One replica is active, and the others stand by.
replicas: 1
# Serve only these namespaces, with a Role in each. Empty: all, with a ClusterRole.
namespaces: []

resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 1Gi
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}

crds:
  # Turn it off for a second release in the cluster, or if an administrator installs the CRDs.
  install: true
rbac:
  # Adds Breakeven's resources to the built-in view, edit and admin roles.
  aggregate: true

monitoring:
  # Prometheus' namespace. With it, engines admit its pods and are scraped too.
  namespace: ""
  # Labels by which your Prometheus selects PodMonitors and rules.
  labels: {}
  # These two need the Prometheus operator's CRDs.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false

gateway:
  # The Gateways to attach to, as in an HTTPRoute.
  parentRefs: []
  # One HTTPRoute each, such as {model: smollm, namespace: default, hostnames: [llm.example.com]}.
  routes: []
