"""`shoal bench config` runs the tasks of a DLComm config."""
