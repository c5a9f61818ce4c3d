# Scales the ServedModel `llama` on queue depth. Leave `replicas` out of that model's manifest.
# It needs the chart's PodMonitor, and this rule in prometheus-adapter's `rules.external`:
#
#   - seriesQuery: breakeven_router_queued_requests
#     resources: {overrides: {namespace: {resource: namespace}}}
#     metricsQuery: max by (model) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
#
# Every router reports the whole model's queue, hence `max`.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: llama
spec:
  scaleTargetRef: {apiVersion: breakeven.dev/v1alpha1, kind: ServedModel, name: llama}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: breakeven_router_queued_requests
          selector:
            matchLabels: {model: llama}
        target: {type: AverageValue, averageValue: "4"}  # waiting requests per engine
  behavior:
    # An engine takes minutes to load, and its cache goes with it. An empty queue does not say how
    # many engines are spare, so they are given up one at a time.
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 180}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
