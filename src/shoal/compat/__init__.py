"""Other libraries' interfaces, on top of Shoal."""
