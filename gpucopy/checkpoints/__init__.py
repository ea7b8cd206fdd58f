"""Samples and evaluates each checkpoint of a run."""
