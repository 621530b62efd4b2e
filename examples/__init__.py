"""Programs that show SeqFuse in use."""
