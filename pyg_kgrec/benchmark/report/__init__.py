"""Tables, statistics and plots of a stored study. Nothing here needs the dataset."""
