"""Errors that a user can fix. Their messages name the cause and never hold a secret."""


class DipmarkError(ValueError):
    """Bad input. The command line prints its message and exits with status 2."""


class ConfigError(DipmarkError):
    """The key config is missing or wrong."""


class TokenizerError(DipmarkError):
    """A tokenizer cannot be loaded, or is not the one that a key was made for."""
