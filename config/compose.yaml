# One server with a password, published on this machine's loopback. docs/deployment.md explains it.
#
#   THERMOCLINE_PASSWORD=... docker compose -f config/compose.yaml up --wait
name: thermocline

services:
  thermocline:
    image: thermocline:latest
    # It comes from `make image`. An image of that name on a registry would be someone else's.
    pull_policy: never
    command: [--include, /etc/thermocline/compose.conf]
    configs:
      - source: settings
        target: /etc/thermocline/compose.conf
    ports:
      - 127.0.0.1:6379:6379
      - 127.0.0.1:9379:9379
    volumes:
      - data:/data
    # What maxmemory leaves of this is the page cache, which speeds up cold reads.
    mem_limit: 2g
    healthcheck:
      test: [CMD, thermocline, ping, 127.0.0.1:6379]
      interval: 5s
      # The first start may import a large Redis directory.
      start_period: 1h
    # Stopping waits for replicas, and takes a last checkpoint.
    stop_grace_period: 1m
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]

configs:
  settings:
    content: |
      requirepass "${THERMOCLINE_PASSWORD:?set it to a long password}"
      maxmemory 1gb
      http-port 9379
      http-bind * -::*

volumes:
  data:
