"""The networks that turn images into features. `table` lists them, and `Embedder` runs one."""
