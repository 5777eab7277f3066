global:
  scrape_interval: 5s

scrape_configs:
  - job_name: rolloutd
    static_configs:
      - targets: ["rolloutd:9090"]
