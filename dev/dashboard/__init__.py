"""The Grafana dashboard, which `make generate` writes into the chart."""
