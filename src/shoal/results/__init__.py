"""What was measured: our own format, and readers and writers of others. Private: the files are the interface."""
