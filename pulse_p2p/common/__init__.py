"""What every other folder uses: safe file operations, stored formats, paths and units."""
