"""What a subcommand raises for a mistake that needs a message and no traceback."""


class UsageError(Exception):
    pass
