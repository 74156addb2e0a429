# Prometheus alert rules. Scrape every livesub process as the job "livesub", every 5 s or less.
groups:
  - name: livesub
    interval: 5s
    rules:
      - alert: LivesubProcessDown
        expr: up{job="livesub"} == 0
        for: 10s
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} does not answer." }
      - alert: LivesubTextStopped
        expr: livesub_problems{component=~"bus|service|model|recognition|translation"} > 0
        for: 5s
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} has a {{ $labels.component }} problem: see its /healthz." }
      - alert: LivesubFeedLost
        expr: livesub_problems{component="feed"} > 0
        for: 10s
        labels: { severity: warning }
        annotations: { summary: "{{ $value }} sessions on {{ $labels.instance }} receive no audio." }
      - alert: LivesubOutputFailing
        expr: livesub_problems{component="output"} > 0
        for: 10s
        labels: { severity: warning }
        annotations: { summary: "{{ $value }} sessions on {{ $labels.instance }} have a failing output." }
      - alert: LivesubModelFailing
        expr: increase(livesub_model_errors_total[5m]) > 0 or increase(livesub_model_replacements_total[5m]) > 0
        labels: { severity: warning }
        annotations: { summary: "A model of the {{ $labels.stage }} has raised an error or hung." }
      - alert: LivesubSpeechSkipped
        # A series appears with its first gap, which increase() would miss.
        expr: >-
          (livesub_gaps_total{reason=~"overload|error"} unless livesub_gaps_total offset 5m)
          or increase(livesub_gaps_total{reason=~"overload|error"}[5m]) > 0
        labels: { severity: warning }
        annotations: { summary: "Speech is missing from {{ $labels.lang }}, because of {{ $labels.reason }}." }
      - alert: LivesubLagHigh
        expr: histogram_quantile(0.95, sum by (le) (rate(livesub_lag_seconds_bucket{stage="policy"}[1m]))) > 2
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "Text follows its audio by {{ $value | humanizeDuration }}." }
