"""Users' files in; results and journals out."""
