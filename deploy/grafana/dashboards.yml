apiVersion: 1
providers:
  - name: keylane
    type: file
    options:
      path: /etc/grafana/dashboards
