"""The code that runs in the process of each rank, and that all kinds of benchmark share. It loads torch."""
