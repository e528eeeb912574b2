"""`shoal bench pairs` times ping-pong between pairs of ranks, to find a slow link or rank."""
