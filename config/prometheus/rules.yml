groups:
  - name: dumpwatch
    rules:
      # Where a run is shared among hosts, each daemon reports the origin that it can see. The true one is the
      # earliest by iteration; then one that made the value comes before one that received it; then the lowest rank.
      # The hosts' clocks play no part. The lower this number, the nearer to the origin.
      - record: incident:dumpwatch_incident:order
        expr: |
          (
              0.0 * dumpwatch_incident_info{cause=~"computed|batch"}
            or
              0.5 * dumpwatch_incident_info{cause="weights"}
            or
              0.25 * dumpwatch_incident_info
          )
          + on (job, instance, run, id) group_left ()
          (dumpwatch_incident_iteration + dumpwatch_incident_rank / 1e6)

      - record: run:dumpwatch_incident:origin
        expr: bottomk by (run, kind, severity, watchpoint) (1, incident:dumpwatch_incident:order)

      - alert: DumpwatchCriticalIncident
        expr: run:dumpwatch_incident:origin{severity="critical"}
        for: 10s  # lets every host report before the origin is named
        labels:
          severity: critical
        annotations: &incident
          summary: >-
            {{ $labels.run }}: {{ $labels.kind }} began at {{ $labels.node }},
            rank {{ $labels.rank }}, iteration {{ $labels.iteration }}
          description: >-
            {{ with $labels.watchpoint }}Watchpoint: {{ . }}. {{ end }}{{ with $labels.cause }}Cause: {{ . }}.
            {{ end }}{{ with $labels.source }}Source: {{ . }}. {{ end }}{{
            if and $labels.user_source (ne $labels.user_source $labels.source) }}Yours: {{ $labels.user_source }}.
            {{ end }}Incident {{ $labels.id }}
            on {{ $labels.instance }} has the whole story.

      - alert: DumpwatchWarningIncident
        expr: run:dumpwatch_incident:origin{severity="warning"}
        for: 10s
        labels:
          severity: warning
        annotations: *incident

      # A spike or a NaN loss may be over before either of the alerts above has fired.
      - alert: DumpwatchPassingIncident
        expr: |
          max by (run, kind) (dumpwatch_closed_incident_timestamp_seconds) > time() - 600
          unless on (run, kind)
          max_over_time(ALERTS{alertname=~"Dumpwatch(Critical|Warning)Incident", alertstate="firing"}[15m])
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: an incident of the kind {{ $labels.kind }} came and went"
          description: It has closed. The web page has its story, and marks it in the curves.

      - alert: DumpwatchDown
        expr: up{job="dumpwatch"} == 0 or absent(up{job="dumpwatch"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'dumpwatch {{ with $labels.instance }}on {{ . }} {{ end }}does not answer'
          description: Its runs are not being checked. See `systemctl status 'dumpwatch@*'` on that host.

      - alert: DumpwatchNothingChecked
        expr: dumpwatch_run_readable == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: nothing is being checked"
          description: The folder is missing, empty, unreadable or hung. `dumpwatch status` says which.

      - alert: DumpwatchUnreadableFiles
        expr: dumpwatch_unreadable_files > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: {{ $value }} files are unreadable"
          description: They were not checked. A full disk is the usual cause. `dumpwatch status` lists them.

      # Any other reason why a run with no open incident is not healthy.
      - alert: DumpwatchUnchecked
        expr: |
          dumpwatch_run_healthy == 0
          unless on (job, instance, run) (
              dumpwatch_incidents_open{severity!="info"} > 0
            or dumpwatch_run_readable == 0
            or dumpwatch_unreadable_files > 0
            or dumpwatch_backlog_files > 0
          )
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: a part of the run is not being checked"
          description: A rank may be missing, or a watchpoint may match nothing. `dumpwatch status` says which.

      - alert: DumpwatchBacklogGrowing
        expr: min_over_time(dumpwatch_backlog_files[5m]) > 1000 and deriv(dumpwatch_backlog_files[10m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: the job writes faster than dumpwatch reads"
          description: Faults are found late. Raise `workers`, share the ranks among hosts, or dump less.

      - alert: DumpwatchDiskWillFill
        expr: predict_linear(dumpwatch_dump_free_bytes[30m], 4 * 3600) < 0 and deriv(dumpwatch_dump_size_bytes[30m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: the dump will fill its disk within four hours"
          description: A job dies when it cannot write its dump. Configure `[run.prune]`, or dump less.

      - alert: DumpwatchInputBound
        expr: avg by (run) (avg_over_time(dumpwatch_pipeline_input_bound[5m])) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }}: training waits for its data"
          description: "`dumpwatch pipeline DIR` and the web page name the slow stage and a remedy."

      - alert: DumpwatchNeedsAttention
        expr: |
          dumpwatch_state_saved == 0
          or dumpwatch_config_last_reload_successful == 0
          or dumpwatch_dump_over_budget == 1
          or increase(dumpwatch_snapshot_errors_total[15m]) > 0
          or increase(dumpwatch_action_errors_total[15m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "dumpwatch on {{ $labels.instance }} could not save, reload, prune, snapshot or act"
          description: Checking goes on. Its log gives the cause and the remedy.
