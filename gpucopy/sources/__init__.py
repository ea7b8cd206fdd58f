"""Everything that turns a user's data into batches of images."""
