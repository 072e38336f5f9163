"""Who sends which chunk when."""
