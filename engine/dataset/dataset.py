"""A dataset: images with their captions and options, and what was wrong with the files."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..captions.caption import Caption
from ..errors import TagloomError


class Example(NamedTuple):
    name: str  # relative to the dataset, with forward slashes
    path: str
    caption: Caption
    multiply: float = 1.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Example":
        caption = Caption(**stored["caption"])
        return cls(**stored)._replace(
            caption=caption._replace(tags=tuple(caption.tags), weights=tuple(caption.weights))
        )

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"caption": self.caption._asdict()}


@dataclass(frozen=True)
class Dataset:
    examples: tuple[Example, ...]
    errors: tuple[str, ...] = ()  # each names its file and remedy; that image is not among the examples
    warnings: tuple[str, ...] = ()
    skip_bad_files: bool = False

    def accepted(self) -> "Dataset":
        """This dataset fit for use, or one error that names every bad file."""
        if self.errors and not (self.skip_bad_files and self.examples):
            remedy = ["Mend these files, or set skip_bad_files to leave them out."] * bool(self.examples)
            raise TagloomError("\n".join([*self.errors, *remedy]))
        if not any(example.multiply for example in self.examples):
            raise TagloomError("Every image has multiply 0, so there is nothing to train. Raise it for some.")
        return replace(self, errors=(), warnings=(*self.warnings, *(f"Left out: {error}" for error in self.errors)))
