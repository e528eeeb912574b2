"""Results as people read them. Private: the commands are the interface."""
