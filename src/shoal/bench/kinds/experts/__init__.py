"""`shoal bench experts` measures the dispatch and combine of shoal.ep."""
