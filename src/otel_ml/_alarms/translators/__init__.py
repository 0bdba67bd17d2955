"""Alarms as rules of Prometheus and CloudWatch."""
