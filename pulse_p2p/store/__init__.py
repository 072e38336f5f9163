"""A home on disk: keys, records, patches, bases, and the versions that they rebuild."""
