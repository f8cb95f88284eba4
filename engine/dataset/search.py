"""Finding images by their tags, names and problems."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from ..captions.caption import Caption, split_tags
from ..captions.rules import TagTable, matchable
from ..captions.trigger import fixed_texts, whole_word
from .checks.check import Check
from .dataset import Dataset, Example
from .formats.disk import Listing
from .formats.reader import YAML, sidecar_paths
from .images.loading import is_image

PROBLEMS = {
    "any problem": "",
    "broken images": "broken_image",
    "broken captions": "bad_file",
    "over the token limit": "over_limit",
    "no caption": "camera_name",
    "empty caption": "empty",
    "missing trigger": "missing_trigger",
    "another spelling": "spelling",
    "duplicates": "duplicate",
    "too small": "small_image",
}
_WITHOUT = ("not ", "without ", "-")
_TRAITS = TagTable(
    [
        (pattern, True)
        for pattern in [
            "* hair",
            "* eyes",
            "* ears",
            "* skin",
            "*tail",
            "*tails",
            "* bangs",
            "*horns",
            "ahoge",
            "freckles",
        ]
    ]
)
_NEARLY_ALL = 0.8


class TagIndex:
    """Each tag's images. Letter case, underscores and escaped brackets make no difference."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        written = defaultdict(list)
        for row, example in enumerate(examples):
            for tag in tags_of(example.caption):
                written[tag].append(row)
        self._rows = {tag: np.unique(rows) for tag, rows in written.items()}
        self._spellings = defaultdict(list)
        for tag in written:
            self._spellings[matchable(tag)].append(tag)

    def with_tag(self, pattern: str) -> np.ndarray:
        """A mask of the rows. A * matches any text. Like a trigger, it may stand within a main prompt or a sentence."""
        table = TagTable([(pattern, True)])
        if "*" in pattern:
            names = [name for name in self._spellings if table.get(name, True)]
        else:
            names = [matchable(pattern)]
        found = np.zeros(len(self.examples), bool)
        for tag in (tag for name in names for tag in self._spellings.get(name, ())):
            found[self._rows[tag]] = True
        lowered = pattern.lower()
        for text, rows in self._fixed_rows.items():
            if lowered in text and whole_word(lowered).search(text):
                found[rows] = True
        return found

    @cached_property
    def _fixed_rows(self) -> dict[str, list[int]]:
        """The rows of each main prompt and sentence, in lower case."""
        rows = defaultdict(list)
        for row, example in enumerate(self.examples):
            for line in (example.caption, *example.caption.lines):
                for text in fixed_texts(line):
                    rows[text.lower()].append(row)
        return rows

    def with_exactly(self, tag: str) -> np.ndarray:
        found = np.zeros(len(self.examples), bool)
        found[self._rows.get(tag, [])] = True
        return found

    def matching(self, query: str) -> np.ndarray:
        """`cat, * hair, not hat, file: 012, folder: outfits`: all of them must hold."""
        found = np.ones(len(self.examples), bool)
        for term in split_tags(query):
            prefix = next((word for word in _WITHOUT if term.lower().startswith(word)), "")
            if matchable(term) in self._spellings:  # such as -_-
                prefix = ""
            matches = self._matches(term[len(prefix) :].strip())
            found &= ~matches if prefix else matches
        return found

    def _matches(self, term: str) -> np.ndarray:
        kind, _, part = term.lower().partition(":")
        if kind == "file":
            return np.array([part.strip() in posixpath.basename(e.name).lower() for e in self.examples], bool)
        if kind == "folder":
            return self.in_folder(part)
        return self.with_tag(term)

    def in_folder(self, folder: str) -> np.ndarray:
        """Or in one below it."""
        start = f"/{folder.strip().lower().replace(os.sep, '/').strip('/')}/"
        return np.array([start in f"/{example.name.lower()}" for example in self.examples], bool)

    def counts(self, rows: Sequence[int] | np.ndarray) -> Counter[str]:
        """In how many of those images each tag is, by its own spelling."""
        chosen = np.zeros(len(self.examples), bool)
        chosen[rows] = True
        counts = {tag: int(np.count_nonzero(chosen[own])) for tag, own in sorted(self._rows.items())}
        return Counter({tag: count for tag, count in counts.items() if count})

    def traits(self, rows: Sequence[int] | np.ndarray) -> list[str]:
        """Hair, eyes and their like that nearly all have. Left out, the trigger learns them."""
        usual = (tag for tag, count in self.counts(rows).most_common() if count >= max(2, _NEARLY_ALL * len(rows)))
        return [tag for tag in usual if _TRAITS.get(tag, True)]


def tags_of(caption: Caption) -> list[str]:
    """A main prompt or an ending with commas counts as several."""
    is_prose = bool(caption.kinds) and caption.body[0].is_sentence
    first = _split(caption.main) if not is_prose else (caption.main,)
    return [*first, *caption.tags, *_split(caption.tail)]


@lru_cache(maxsize=4096)
def _split(text: str) -> tuple[str, ...]:
    return tuple(split_tags(text))


def with_problem(examples: Sequence[Example], check: Check, kind: str) -> np.ndarray:
    """A mask of the rows. An empty `kind` is any."""
    problems = [*check.captions.dataset.errors, *check.warnings]
    files = {problem.file for problem in problems if kind in ("", problem.kind)}
    stems = {os.path.splitext(file)[0] for file in files - {example.path for example in examples}}  # caption files
    paths = (example.path for example in examples)
    return np.array([path in files or bool({path, os.path.splitext(path)[0]} & stems) for path in paths], bool)


def unreadable_examples(dataset: Dataset) -> list[Example]:
    """Stand-ins for the images that were left out for their caption files."""
    files = {error.file for error in dataset.errors}
    folders = {os.path.dirname(file) for file in files if os.path.isfile(file)}
    suffixes = (*YAML, *(suffix for source in dataset.sources for suffix in source.caption_suffixes))
    found = []
    for listing in map(Listing, sorted(folders)):
        for image in filter(is_image, listing.files):
            if files.intersection(sidecar_paths(listing, image, suffixes)):
                found.append(Example(image, os.path.join(listing.folder, image), Caption()))
    return found
