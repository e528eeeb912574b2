"""`shoal bench transfer` measures the one-sided reads and writes of shoal.p2p."""
