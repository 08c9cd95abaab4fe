"""What the Helm chart's pods do with the Kubernetes API and with their node."""
