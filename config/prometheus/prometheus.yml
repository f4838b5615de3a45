# A whole Prometheus configuration for dumpwatch. To add it to yours, take the rule file and the job.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: dumpwatch  # the rules rely on this name
    static_configs:
      - targets: ["127.0.0.1:19470"]  # one per host
    # For a daemon with --web.config.file:
    # scheme: https
    # tls_config: {ca_file: ca.pem}
    # basic_auth: {username: prometheus, password_file: dumpwatch.password}
