"""Measures a torch.distributed backend as a job meets it. Private: `shoal bench` is the interface."""
