"""Checks inputs, embeds them, runs the statistics and assembles a report."""
