"""The limits on size and nesting that all readers of users' files share, and their messages."""

MB = 2**20
MAX_CASE_SIZE = 64 * MB
MAX_DEPTH = 100
"""Within one field of a case."""
MAX_FILE_DEPTH = MAX_DEPTH + 20
"""Where a reader gives up, since the cases may be nested themselves."""

TOO_LARGE = f"a case is larger than {MAX_CASE_SIZE // MB} MB. Check for a quote or bracket left open."
TOO_LONG = "a number is too long. Put it in quotes."
TOO_DEEP = f"the data is nested more than {MAX_DEPTH} levels deep. Flatten it."
