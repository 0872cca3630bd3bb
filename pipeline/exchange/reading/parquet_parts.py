"""A folder of Parquet files that are the parts of one table, as Spark, Ray Data and Hugging Face write them."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from framebank.errors import FramebankError
from framebank.pipeline.exchange.description import DESCRIPTION_KEY


class ParquetParts:
    """Reads the parts in order, as `ParquetFile` reads one. A folder named `KEY=VALUE` gives its parts a column."""

    def __init__(self, folder: Path, files: list[Path]) -> None:
        schemas = []
        for file in files:
            try:
                schemas.append(schema := pyarrow.parquet.read_schema(file))
            except (OSError, pa.ArrowException) as error:
                raise FramebankError(f"{file}: cannot be read as Parquet: {error}") from error
            if DESCRIPTION_KEY.encode() in (schema.metadata or {}):
                raise FramebankError(f"{file}: is an export of framebank's; import it by its own path")
            if set(schema.names) != set(schemas[0].names):
                raise FramebankError(f"{file}: has other columns than {files[0].name}; import each by its own path")
        levels = (name.partition("=") for name in files[0].relative_to(folder).parts[:-1])
        # Such a value stays text, since an id can look like a number.
        keys = pa.schema({key: pa.string() for key, equals, _ in levels if equals and key not in schemas[0].names})
        self.schema_arrow = pa.unify_schemas([*schemas, keys], promote_options="permissive")
        self._dataset = pyarrow.dataset.dataset(
            list(map(str, files)),
            self.schema_arrow,
            "parquet",
            partitioning=pyarrow.dataset.partitioning(keys, flavor="hive"),
            partition_base_dir=str(folder),
        )

    def iter_batches(
        self, batch_size: int = 65536, *, columns: list[str], use_threads: bool
    ) -> Iterator[pa.RecordBatch]:
        # A scan of the whole would read ahead of its consumer without a bound.
        for part in self._dataset.get_fragments():
            batches = part.to_batches(
                self.schema_arrow, columns, batch_size=batch_size, batch_readahead=1, use_threads=use_threads
            )
            yield from filter(len, batches)
