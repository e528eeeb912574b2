"""Says why a job is stuck, from its trace. Private: `shoal watch` and `shoal diagnose` are the interface."""
