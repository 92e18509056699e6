# Scrapes one node that has `metrics = "127.0.0.1:9410"` under [node].
# For each further node, add a target and a discovery URL.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: trtllmd
    static_configs:
      - targets: ["127.0.0.1:9410"]

  # The servers' own metrics, labelled with `slot` and `group`.
  - job_name: trtllmd-slots
    http_sd_configs:
      - url: http://127.0.0.1:9410/v1/discovery
        refresh_interval: 15s
