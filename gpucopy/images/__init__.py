"""Any source of images becomes ordered uint8 batches with names, and then features."""
