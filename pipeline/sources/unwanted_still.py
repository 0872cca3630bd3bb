"""An image that was named as a source, in a job that takes no images."""

from dataclasses import dataclass, field
from typing import IO

from framebank.pipeline.sources.source import FileInfo, Source
from framebank.spelling import option


def image_options() -> str:
    """Say which options take images."""
    return (
        f"{option('images')} takes each image as an item, "
        f"and {option('frame_folders')} FPS each folder of numbered images as a video"
    )


@dataclass(slots=True)
class UnwantedStill(Source):
    """It is refused only when it is to be decoded. So it may be an animation, and rows that it has stay current."""

    file: Source = field(kw_only=True, repr=False)

    @classmethod
    def of(cls, file: Source) -> "UnwantedStill":
        return cls(
            file.path,
            file.name_at,
            file.given_id,
            file.clip,
            file.metadata,
            listed_in=file.listed_in,
            line=file.line,
            file=file,
        )

    def describe(self) -> FileInfo:
        return self.file.describe()

    def open(self) -> IO[bytes]:
        return self.file.open()

    def underlying(self) -> Source:
        return self.file

    def is_remote(self) -> bool:
        return self.file.is_remote()

    def native_path(self) -> str | None:
        return self.file.native_path()

    def ids(self) -> list[str]:
        return self.file.ids()
