"""Tables, statistics and plots of a stored study. Nothing here needs torch or the dataset."""
