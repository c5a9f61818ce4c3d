groups:
  - name: breakeven
    rules:
      - alert: BreakevenOperatorDown
        expr: absent(breakeven_operator_active == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No operator is active. Models serve on, but toggles and spec changes wait.
      - alert: BreakevenReconcileFailing
        expr: sum by (kind) (rate(breakeven_operator_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The operator keeps failing to reconcile a {{ $labels.kind }}. Its log says why."
      - alert: BreakevenModelDown
        expr: >-
          max by (model_namespace, model) (breakeven_model_ready) == 0
          and max by (model_namespace, model) (breakeven_model_degraded) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.model_namespace }}/{{ $labels.model }} cannot serve.
            Its Ready condition says why.
      - alert: BreakevenModelDegraded
        expr: max by (model_namespace, model) (breakeven_model_degraded) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model_namespace }}/{{ $labels.model }} has a problem.
            Its Degraded condition names it.
      - alert: BreakevenRequestsFailing
        expr: >-
          sum by (namespace, model) (rate(breakeven_router_requests_total{code=~"5.."}[5m]))
          / sum by (namespace, model) (rate(breakeven_router_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests to {{ $labels.namespace }}/{{ $labels.model }} fail."
      - alert: BreakevenQueueLong
        expr: min by (namespace, model) (breakeven_router_engine_queue_seconds) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Every engine of {{ $labels.namespace }}/{{ $labels.model }} has over 5 s of prefill
            queued. Add replicas.
      - alert: BreakevenCachingFlapping
        expr: sum by (model_namespace, model) (increase(breakeven_model_toggles_total[1h])) > 6
        labels: {severity: warning}
        annotations:
          summary: >-
            Caching for {{ $labels.model_namespace }}/{{ $labels.model }} toggled over 6 times in
            an hour. Lengthen spec.caching.window or minDwell.
      - alert: BreakevenCachingAgainstAdvice
        expr: >-
          max by (model_namespace, model) (breakeven_model_caching_enabled)
          != max by (model_namespace, model) (breakeven_model_caching_recommended)
        for: 6h
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.model_namespace }}/{{ $labels.model }} is held in the caching mode that
            Auto would not choose.
