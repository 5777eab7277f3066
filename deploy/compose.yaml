# rolloutd and a Prometheus that watches it. First make deploy/config, as docs/deploy.md says.
name: rolloutd

services:
  rolloutd:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    ports:
      - "5000:5000"
    volumes:
      - ./config:/etc/rolloutd:ro
      - state:/var/lib/rolloutd
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 4m  # drain_timeout, and time to remove sandboxes
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - "127.0.0.1:9090:9090"
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

volumes:
  state:
  metrics:
