"""Measures a backend as a job meets it. Private: `shoal bench` is the interface.

A config, a sweep or a workload becomes a `Run` of tasks without loading torch. `ranks/` is what then runs on them.
"""
