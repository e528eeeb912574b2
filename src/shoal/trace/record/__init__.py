"""What runs inside a traced job."""
