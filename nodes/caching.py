"""The files that nodes' cached outputs stand for. Once one is gone, its node must run again."""

from collections import Counter, defaultdict
from pathlib import Path

_files: defaultdict[str | None, set[Path]] = defaultdict(set)
_losses: Counter[str | None] = Counter()


def rely_on(node_id: str | None, *paths: Path) -> None:
    _files[node_id].update(paths)


def count_losses(node_id: str | None) -> int:
    """For IS_CHANGED, which is not told a node's linked inputs and so cannot find its run."""
    if gone := {path for path in _files[node_id] if not path.exists()}:
        _files[node_id] -= gone
        _losses[node_id] += 1
    return _losses[node_id]
