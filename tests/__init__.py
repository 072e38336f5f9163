"""verl installs a package of this name, which would hide this folder if it were not one too."""
