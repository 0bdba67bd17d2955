"""Records in, firings and clearings out."""
