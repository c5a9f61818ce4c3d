# A Grafana dashboard. The chart turns it into JSON.
uid: breakeven
title: Breakeven
schemaVersion: 39
refresh: 30s
time: {from: now-3h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
    - name: namespace
      type: query
      datasource: &prometheus {type: prometheus, uid: "${datasource}"}
      query: label_values(breakeven_model_ready, model_namespace)
      refresh: 2
    - name: model
      type: query
      datasource: *prometheus
      query: label_values(breakeven_model_ready{model_namespace="$namespace"}, model)
      refresh: 2
panels:
  - title: Hit rate against break-even
    description: Caching pays while the hit rate is above break-even. Both are known while it is off.
    type: timeseries
    datasource: *prometheus
    gridPos: {x: 0, "y": 0, w: 12, h: 9}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: hit rate
        expr: max(breakeven_model_hit_rate{model_namespace="$namespace", model="$model"})
      - refId: B
        legendFormat: break-even
        expr: max(breakeven_model_break_even_hit_rate{model_namespace="$namespace", model="$model"})
      - refId: C
        legendFormat: served from the cache
        expr: >-
          sum(rate(breakeven_router_cached_tokens_total{namespace="$namespace", model="$model"}[$__rate_interval]))
          / sum(rate(breakeven_router_prompt_tokens_total{namespace="$namespace", model="$model"}[$__rate_interval]))
  - title: Tax
    description: The extra time that the same work takes with caching on and no hits.
    type: timeseries
    datasource: *prometheus
    gridPos: {x: 12, "y": 0, w: 6, h: 9}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        legendFormat: tax
        expr: max(breakeven_model_tax{model_namespace="$namespace", model="$model"})
  - title: Caching
    type: state-timeline
    datasource: *prometheus
    gridPos: {x: 18, "y": 0, w: 6, h: 9}
    fieldConfig:
      defaults:
        color: {mode: fixed}
        mappings:
          - type: value
            options: {"0": {text: "Off", color: orange}, "1": {text: "On", color: green}}
    targets:
      - refId: A
        legendFormat: mode
        expr: max(breakeven_model_caching_enabled{model_namespace="$namespace", model="$model"})
      - refId: B
        legendFormat: Auto's choice
        expr: max(breakeven_model_caching_recommended{model_namespace="$namespace", model="$model"})
  - title: Time to first token
    type: timeseries
    datasource: *prometheus
    gridPos: {x: 0, "y": 9, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        legendFormat: median
        expr: >-
          histogram_quantile(0.5, sum by (le)
          (rate(breakeven_router_time_to_first_token_seconds_bucket{namespace="$namespace", model="$model"}[$__rate_interval])))
      - refId: B
        legendFormat: p95
        expr: >-
          histogram_quantile(0.95, sum by (le)
          (rate(breakeven_router_time_to_first_token_seconds_bucket{namespace="$namespace", model="$model"}[$__rate_interval])))
  - title: Requests by status
    type: timeseries
    datasource: *prometheus
    gridPos: {x: 12, "y": 9, w: 12, h: 8}
    fieldConfig: {defaults: {unit: reqps, min: 0}}
    targets:
      - refId: A
        legendFormat: "{{code}}"
        expr: sum by (code) (rate(breakeven_router_requests_total{namespace="$namespace", model="$model"}[$__rate_interval]))
  - title: Running requests per engine
    type: timeseries
    datasource: *prometheus
    gridPos: {x: 0, "y": 17, w: 8, h: 8}
    fieldConfig: {defaults: {min: 0}}
    targets:
      - refId: A
        legendFormat: "{{engine}}"
        expr: max by (engine) (breakeven_router_engine_running_requests{namespace="$namespace", model="$model"})
  - title: Waiting requests per engine
    type: timeseries
    datasource: *prometheus
    gridPos: {x: 8, "y": 17, w: 8, h: 8}
    fieldConfig: {defaults: {min: 0}}
    targets:
      - refId: A
        legendFormat: "{{engine}}"
        expr: max by (engine) (breakeven_router_engine_waiting_requests{namespace="$namespace", model="$model"})
  - title: KV memory in use per engine
    type: timeseries
    datasource: *prometheus
    gridPos: {x: 16, "y": 17, w: 8, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0, max: 1}}
    targets:
      - refId: A
        legendFormat: "{{engine}}"
        expr: max by (engine) (breakeven_router_engine_kv_usage_ratio{namespace="$namespace", model="$model"})
