"""`shoal bench replay` repeats the calls that a trace of a job has recorded."""
