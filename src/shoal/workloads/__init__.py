"""What a job runs: a model and a parallel plan, and the communication that follows from them. Private."""
