"""A path that keeps its spelling."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputPath:
    """Marks a string in a list as a path, not a row of text. Unlike `pathlib.Path`, it keeps a URL's double slash.

    Args:
        path: A path, URL, glob pattern or directory.

    Example:
        >>> sources = [InputPath("s3://bucket/2026/"), InputPath("s3://bucket/2027/*.parquet")]
    """

    path: str

    def __fspath__(self) -> str:
        return self.path
