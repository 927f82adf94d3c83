"""The exception hierarchy. The command line prints each of these as one line."""


class ProbestoreError(Exception):
    """A problem that the user can fix. The message is one line and names the cause."""


class InvalidInputError(ProbestoreError):
    """An argument, an option, a recipe or an input row is invalid."""


class CorruptStoreError(ProbestoreError):
    """A store's data is missing, truncated or fails its checksum."""


class ModelMismatchError(ProbestoreError):
    """The model or tokenizer differs from the one that a store or guard records."""


class ClusterError(ProbestoreError):
    """Ray is unreachable, lacks the requested resources, or a worker failed on every attempt."""


class TransientStorageError(ProbestoreError):
    """A storage operation failed, and may succeed if it is retried."""
