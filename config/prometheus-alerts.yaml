# Prometheus's alerting rules, for a scrape job named thermocline. See docs/deployment.md.
groups:
  - name: thermocline
    rules:
      - alert: ThermoclineDown
        expr: >-
          up{job="thermocline"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics"
          description: It has stopped, is still loading, or is stuck. Its /health and its log say which.

      - alert: ThermoclineRestarting
        expr: >-
          resets(thermocline_uptime_seconds[30m]) > 2
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting"
          description: The end of its log says why it stopped.

      - alert: ThermoclineDiskFull
        expr: >-
          thermocline_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses growing writes"
          description: Delete keys, add space or raise maxdisk.

      - alert: ThermoclineDiskFilling
        expr: >-
          thermocline_disk_data_bytes / thermocline_disk_data_max_bytes > 0.85
          unless increase(thermocline_evicted_keys_total[6h]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has filled {{ $value | humanizePercentage }} of its disk"
          description: Without an eviction policy, it will soon refuse growing writes.

      - alert: ThermoclineWritesStalled
        expr: >-
          rate(thermocline_write_stall_seconds_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Writers to {{ $labels.instance }} wait {{ $value | humanizePercentage }} of the time"
          description: Writes outrun the disk.

      - alert: ThermoclineLinkDown
        expr: >-
          thermocline_primary_link_up == 0 unless thermocline_primary_copy_in_progress == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The replica {{ $labels.instance }} has lost its primary"
          description: The label of thermocline_primary_link_error_info says why.

      - alert: ThermoclineDataDamaged
        expr: >-
          thermocline_data_damaged == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses writes, since its data is damaged"
          description: Promote a replica, restore from the archive, or salvage the directory.

      - alert: ThermoclineArchiveBehind
        expr: >-
          thermocline_archive_lag_seconds > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The archive of {{ $labels.instance }} is {{ $value | humanizeDuration }} behind"
          description: It is slow or absent, or awaits a base copy. Its status page says which.

      - alert: ThermoclineClientsRefused
        expr: >-
          increase(thermocline_rejected_connections_total[5m]) + increase(thermocline_evicted_clients_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses or disconnects clients"
          description: They are too many, or hold too much memory.

      - alert: ThermoclineMemoryShort
        expr: >-
          thermocline_estimated_hit_ratio{factor="2"} - ignoring (factor) thermocline_estimated_hit_ratio{factor="1"} > 0.1
          and rate(thermocline_hot_misses_total[5m]) > 100
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Twice the maxmemory would give {{ $labels.instance }} {{ $value | humanizePercentage }} more hits"
          description: Its status page says what to set.
