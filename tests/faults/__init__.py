"""Breaks real workers and a real three-broker Kafka under load, and checks them against the reference."""
