"""A dataset: images with their captions and options, and what was wrong with the files."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..captions.caption import Caption
from ..errors import Problem, TagloomError
from ..settings import DatasetSettings


class Example(NamedTuple):
    name: str  # relative to the dataset, with forward slashes
    path: str
    caption: Caption
    multiply: float = 1.0
    flip_p: float | None = None  # None takes the run's setting
    loss_scale: float = 1.0
    batch_id: str | None = None
    captioned_by_name: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Example":
        return cls(**stored)._replace(caption=Caption.from_json(stored["caption"]))

    def to_json(self) -> dict[str, Any]:
        fields = self._asdict() | {"caption": self.caption.to_json()}
        return {name: value for name, value in fields.items() if value != self._field_defaults.get(name)}


@dataclass(frozen=True)
class Dataset:
    examples: tuple[Example, ...]  # sorted by name
    errors: tuple[Problem, ...] = ()  # these images are not among the examples
    warnings: tuple[Problem, ...] = ()
    remarks: tuple[Problem, ...] = ()  # too slight for previews: only the check shows them
    files: tuple[str, ...] = ()  # every caption, list and option file that was read
    sources: tuple[DatasetSettings, ...] = ()  # how it was read, with absolute paths
    skip_bad_files: bool = False
    rooms_needed: dict[object, int] = field(default_factory=dict, init=False, repr=False, compare=False)  # a memo

    def accepted(self) -> "Dataset":
        """This dataset fit for use, or one error that names every bad file."""
        if self.errors and not (self.skip_bad_files and self.examples):
            remedy = []
            if self.examples:
                remedy = ["Mend these files, or set skip_bad_files to leave them out."]
            raise TagloomError("\n".join([*map(str, self.errors), *remedy]))
        if not any(example.multiply for example in self.examples):
            raise TagloomError("Every image has multiply 0, so there is nothing to train. Raise it for some.")
        skipped = (error._replace(cause=f"left out: {error.cause}") for error in self.errors)
        return replace(self, errors=(), warnings=(*skipped, *self.warnings))
