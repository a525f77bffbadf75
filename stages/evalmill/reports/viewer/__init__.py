"""`evalmill view`: a local page over run folders."""
