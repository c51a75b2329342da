"""What a maintainer measures, from a clone. See README.md here. It is not in the wheel or the archive."""
