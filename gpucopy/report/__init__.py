"""The result of an evaluation, its stored form, its text and its page."""
