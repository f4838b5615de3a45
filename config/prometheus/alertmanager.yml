# Sends dumpwatch's alerts to a webhook. Put your own address or another kind of receiver in its place.
route:
  receiver: people
  group_by: [alertname, run]
  group_wait: 5s
  group_interval: 1m
  repeat_interval: 12h

receivers:
  - name: people
    webhook_configs:
      - url: http://127.0.0.1:5001/
        send_resolved: true

# One page per run is enough.
inhibit_rules:
  - source_matchers: [severity="critical", run!=""]
    target_matchers: [severity="warning"]
    equal: [run]
