global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: keylane
    static_configs:
      - targets: ["keylane:8470"]
        labels: { environment: default } # as KEYLANE_ENVIRONMENT
