"""Finds copies in three steps: retrieve candidates, verify each pair, and calibrate the matches that are left."""
