"""What a job did: the recorder, its files, and readers. Private: the commands and the files are the interface."""
