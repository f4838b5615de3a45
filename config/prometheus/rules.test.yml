# promtool test rules rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: three hosts share a run, and the one that made the value first is named
    interval: 1m
    input_series:
      - series: dumpwatch_incident_info{instance="a", run="r", id="1", kind="non_finite", severity="critical", rank="0", iteration="7", node="AllReduce-op1", cause="unknown"}
        values: 1x5
      - {series: 'dumpwatch_incident_iteration{instance="a", run="r", id="1"}', values: 7x5}
      - {series: 'dumpwatch_incident_rank{instance="a", run="r", id="1"}', values: 0x5}
      - series: dumpwatch_incident_info{instance="b", run="r", id="1", kind="non_finite", severity="critical", rank="9", iteration="7", node="Log-op3", cause="computed", source="net.py:4"}
        values: 1x5
      - {series: 'dumpwatch_incident_iteration{instance="b", run="r", id="1"}', values: 7x5}
      - {series: 'dumpwatch_incident_rank{instance="b", run="r", id="1"}', values: 9x5}
      - series: dumpwatch_incident_info{instance="c", run="r", id="4", kind="non_finite", severity="critical", rank="2", iteration="10", node="Exp-op2", cause="computed"}
        values: 1x5
      - {series: 'dumpwatch_incident_iteration{instance="c", run="r", id="4"}', values: 10x5}
      - {series: 'dumpwatch_incident_rank{instance="c", run="r", id="4"}', values: 2x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: DumpwatchWarningIncident}
      - eval_time: 2m
        alertname: DumpwatchCriticalIncident
        exp_alerts:
          - exp_labels: {instance: b, run: r, id: "1", kind: non_finite, severity: critical, rank: "9", iteration: "7", node: Log-op3, cause: computed, source: "net.py:4"}
            exp_annotations:
              summary: "r: non_finite began at Log-op3, rank 9, iteration 7"
              description: "Cause: computed. Source: net.py:4. Incident 1 on b has the whole story."

  - name: a warning incident
    interval: 1m
    input_series:
      - series: dumpwatch_incident_info{instance="a", run="r", id="2", kind="watchpoint", severity="warning", rank="0", iteration="3", node="fc", watchpoint="big"}
        values: 1x5
      - {series: 'dumpwatch_incident_iteration{instance="a", run="r", id="2"}', values: 3x5}
      - {series: 'dumpwatch_incident_rank{instance="a", run="r", id="2"}', values: 0x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: DumpwatchCriticalIncident}
      - eval_time: 2m
        alertname: DumpwatchWarningIncident
        exp_alerts:
          - exp_labels: {instance: a, run: r, id: "2", kind: watchpoint, severity: warning, rank: "0", iteration: "3", node: fc, watchpoint: big}
            exp_annotations:
              summary: "r: watchpoint began at fc, rank 0, iteration 3"
              description: "Watchpoint: big. Incident 2 on a has the whole story."

  - name: a kind that came later alerts like any other, with the user's own line beside a library's
    interval: 1m
    input_series:
      - series: dumpwatch_incident_info{instance="a", run="r", id="3", kind="no_gradient", severity="warning", rank="0", iteration="0", node="fc.weight", source="lib.py:9", user_source="train.py:4"}
        values: 1x5
      - {series: 'dumpwatch_incident_iteration{instance="a", run="r", id="3"}', values: 0x5}
      - {series: 'dumpwatch_incident_rank{instance="a", run="r", id="3"}', values: 0x5}
    alert_rule_test:
      - eval_time: 2m
        alertname: DumpwatchWarningIncident
        exp_alerts:
          - exp_labels: {instance: a, run: r, id: "3", kind: no_gradient, severity: warning, rank: "0", iteration: "0", node: fc.weight, source: "lib.py:9", user_source: "train.py:4"}
            exp_annotations:
              summary: "r: no_gradient began at fc.weight, rank 0, iteration 0"
              description: "Source: lib.py:9. Yours: train.py:4. Incident 3 on a has the whole story."

  - name: an incident that has closed alerts for ten minutes, unless it alerted while it was open
    interval: 1m
    input_series:
      - {series: 'dumpwatch_closed_incident_timestamp_seconds{run="brief", kind="spike"}', values: _x4 200x30}
      - {series: 'dumpwatch_closed_incident_timestamp_seconds{run="long", kind="spike"}', values: _x4 0x30}
      - {series: 'dumpwatch_incident_info{run="long", id="1", kind="spike", severity="warning"}', values: 1x3 stale}
      - {series: 'dumpwatch_incident_iteration{run="long", id="1"}', values: 9x3 stale}
      - {series: 'dumpwatch_incident_rank{run="long", id="1"}', values: 0x3 stale}
    alert_rule_test:
      - eval_time: 6m
        alertname: DumpwatchPassingIncident
        exp_alerts:
          - exp_labels: {run: brief, kind: spike, severity: warning}
            exp_annotations:
              summary: "brief: an incident of the kind spike came and went"
              description: It has closed. The web page has its story, and marks it in the curves.
      - {eval_time: 20m, alertname: DumpwatchPassingIncident}

  - name: each alert on the daemon fires for the run or host that is unwell, and not for the one that is well
    interval: 1m
    input_series:
      - {series: 'up{job="dumpwatch", instance="well"}', values: 1x60}
      - {series: 'up{job="dumpwatch", instance="ill"}', values: 0x60}
      - {series: 'dumpwatch_state_saved{instance="well"}', values: 1x60}
      - {series: 'dumpwatch_state_saved{instance="ill"}', values: 0x60}
      - {series: 'dumpwatch_run_readable{run="well"}', values: 0x10 1x50}
      - {series: 'dumpwatch_run_readable{run="ill"}', values: 0x60}
      - {series: 'dumpwatch_run_healthy{run="well"}', values: 1x60}
      - {series: 'dumpwatch_run_healthy{run="ill"}', values: 0x60}
      - {series: 'dumpwatch_run_healthy{run="lacks a rank"}', values: 0x60}
      - {series: 'dumpwatch_run_healthy{run="has a fault"}', values: 0x60}
      - {series: 'dumpwatch_incidents_open{run="has a fault", severity="warning"}', values: 1x60}
      - {series: 'dumpwatch_unreadable_files{run="well"}', values: 0x39 1 0x20}
      - {series: 'dumpwatch_unreadable_files{run="ill"}', values: 3x60}
      - {series: 'dumpwatch_backlog_files{run="well"}', values: 900000-1000x60}
      - {series: 'dumpwatch_backlog_files{run="ill"}', values: 0+1000x60}
      - {series: 'dumpwatch_dump_free_bytes{run="well"}', values: 100000-10x60}
      - {series: 'dumpwatch_dump_size_bytes{run="well"}', values: 0+10x60}
      - {series: 'dumpwatch_dump_free_bytes{run="ill"}', values: 100000-1000x60}
      - {series: 'dumpwatch_dump_size_bytes{run="ill"}', values: 0+1000x60}
      - {series: 'dumpwatch_pipeline_input_bound{run="well", rank="0"}', values: 1x5 0x55}
      - {series: 'dumpwatch_pipeline_input_bound{run="ill", rank="0"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname, run, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="DumpwatchDown", instance="ill"}', value: 1}
          - {labels: '{alertname="DumpwatchNeedsAttention", instance="ill"}', value: 1}
          - {labels: '{alertname="DumpwatchNothingChecked", run="ill"}', value: 1}
          - {labels: '{alertname="DumpwatchUnreadableFiles", run="ill"}', value: 1}
          - {labels: '{alertname="DumpwatchUnchecked", run="lacks a rank"}', value: 1}
          - {labels: '{alertname="DumpwatchBacklogGrowing", run="ill"}', value: 1}
          - {labels: '{alertname="DumpwatchDiskWillFill", run="ill"}', value: 1}
          - {labels: '{alertname="DumpwatchInputBound", run="ill"}', value: 1}
