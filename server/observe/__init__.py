"""Logs, counters, metrics and systemd's notifications."""
