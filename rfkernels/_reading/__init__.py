"""From the files and data frames that users have, to sequences."""
