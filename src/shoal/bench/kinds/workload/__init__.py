"""`shoal bench workload` runs the communication of one step of a model."""
