"""Evaluates a model again and again as it trains: the core of the metric, the callback and the checkpoint sweep."""
