"""`shoal bench sweep` measures collectives over a range of sizes, as nccl-tests does."""
