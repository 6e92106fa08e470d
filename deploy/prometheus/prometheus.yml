global:
  scrape_interval: 10s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: coview
    static_configs:
      - targets: ["worker-1:6066", "worker-2:6066"]
