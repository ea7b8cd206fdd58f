"""The benchmark harness: copy metrics beside quality metrics."""
