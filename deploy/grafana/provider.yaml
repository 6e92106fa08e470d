apiVersion: 1
providers:
  - {name: coview, type: file, options: {path: /etc/grafana/dashboards}}
