"""Progressive expansion by cyclic replication."""


def source_key(key: str, source_streams: int) -> str:
    """The tensor of a model with `source_streams` streams that `key` starts from: E[n + k] ← E[k]."""
    if key.startswith("embedding."):
        return f"embedding.{int(key.removeprefix('embedding.')) % source_streams}"
    return key


def can_grow(source_streams: int, streams: int) -> bool:
    """Only at a multiple does the new final stream start as the old final stream."""
    return streams % source_streams == 0


def noisy_streams(source_streams: int, streams: int, tied_head: bool) -> range:
    """Whose embedding tables may get noise. The last copy of each old table stays exact, and so does a tied head."""
    return range(tied_head, streams - source_streams)
