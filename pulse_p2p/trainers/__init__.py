"""One thin module for each training framework."""
