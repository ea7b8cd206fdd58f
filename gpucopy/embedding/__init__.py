"""Runs a source through a backbone, and keeps what the comparisons need."""
