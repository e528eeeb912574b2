"""Reads DLComm's configs."""
