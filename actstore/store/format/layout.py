"""Where each object of a store lies, and what its JSON records hold. docs/format.md is the same in words."""

import base64
import re
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationInfo, field_serializer, model_validator

from actstore.errors import DamagedError, UsageError
from actstore.hooks import LOSS
from actstore.models import Intervention
from actstore.records import ModelRecord, Record, fingerprint
from actstore.storage import Storage

FORMAT = 1
STORE_KEY = "actstore.json"
VOCABULARY_KEY = "vocabulary.parquet"
DATASET_FOLDERS = ("receipts", "cache", "catalog", "data")  # each has a folder a dataset; removed in this order
POOLED = "tokens:pooled"  # with `--keep last|mean --where`, the field that says which tokens passed
INPUT_ROW = "actstore.input_row"  # the field that numbers a text's row in its input, where blank rows count too
COMMITTED, ABANDONED = b"committed\n", b"abandoned\n"  # the outcomes of an annotation of several datasets
REPAIR = "Run `actstore verify STORE --repair`."

Keep = Literal["all", "last", "mean", "stats"]
Dtype = Literal["float16", "float32", "int8"]
Precision = Literal["exact", "half", "fast"]
SCALE_BYTES = 4  # at the end of each int8 row

_STEERED = "+steered:"  # in a written precision, before the fingerprint of the dataset's intervention
_USERS_POOLED = "tokens::pooled"  # the field of a user's token column of that name
_NAME = re.compile(r"\w[\w.\-]{0,79}")

# Keys are made of these, so a record from elsewhere cannot lead out of its folder.
_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
_Hook = Annotated[str, Field(pattern=r"^\w[^/\\\x00]*$")]
_Size = Annotated[int, Field(gt=0, lt=1 << 48)]


class StoreRecord(Record):
    advice = "Restore it from a copy."

    format: int
    model: ModelRecord


class DatasetRecord(Record):
    name: str
    fingerprint: _Digest
    keep: Keep | Literal["pooled"]  # "pooled": imported, one row a sequence, pooled in an unknown way
    mean_has_first: bool
    dtype: Dtype | Literal["mixed"]  # "mixed": its extractions differ, so a release that reads only this must refuse
    precision: Precision | Literal["imported"]
    documents: _Size
    sequences: _Size
    tokens: _Size
    rows: _Size
    shard_rows: _Size
    columns: list[str]
    digests: dict[str, str]
    settings: dict[str, Any]
    token_columns: list[str] = Field(default_factory=list)
    products: Literal["float32", "float16", "bfloat16"] | None = None  # None if it was imported, or is from 1.x
    input_rows: int | None = None  # those read, blank ones included. None if the sequences have no INPUT_ROW
    intervention: Intervention | None = None  # what the model ran under

    @field_serializer("precision", when_used="json")
    def _marked(self, precision: str) -> str:
        """A release that would ignore the intervention, and resume without it, refuses a precision that it lacks."""
        return f"{precision}{_STEERED}{self.intervention.fingerprint}" if self.intervention else precision

    @model_validator(mode="before")
    @classmethod
    def _unmarked(cls, fields: Any, info: ValidationInfo) -> Any:
        if info.mode != "json" or not isinstance(fields, dict) or not isinstance(fields.get("precision"), str):
            return fields
        precision, _, digest = fields["precision"].partition(_STEERED)
        written = fields.get("intervention")
        if digest != (Intervention.model_validate(written).fingerprint if written else ""):
            raise ValueError("its intervention does not match its digest")
        return {**fields, "precision": precision}

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        first = self.settings.get("first_position", 0)
        if self.rows != (self.tokens if self.per_token else self.sequences) or self.tokens < self.sequences:
            raise ValueError("its counts of rows, tokens and sequences disagree")
        if not isinstance(first, int) or not 0 <= first < 1 << 30:
            raise ValueError("its first position is not a position")
        return self

    @property
    def parts(self) -> int:
        return -(-self.rows // self.shard_rows)

    @property
    def per_token(self) -> bool:
        return self.keep in ("all", "stats")

    @property
    def has_rows(self) -> bool:
        """Whether values are stored, and not only their statistics."""
        return self.keep != "stats"

    @property
    def pooling(self) -> str | None:
        """How each sequence became one stored row, if it did."""
        return None if self.per_token else self.keep

    @property
    def is_imported(self) -> bool:
        return self.precision == "imported"

    @property
    def first_position(self) -> int:
        """Of each sequence's first stored row. An imported array may have been saved without position 0."""
        return int(self.settings.get("first_position", 0))

    @property
    def has_position_zero(self) -> bool:
        return self.pooling in (None, "last") and not self.first_position and not self.pools_some

    @property
    def pools_some(self) -> bool:
        """Whether only the tokens that passed a filter were pooled."""
        return self.pooling is not None and self.settings.get("where") is not None

    @property
    def repair_advice(self) -> str:
        if self.is_imported:
            return "Run the import that made it again, or the copy: it writes the damaged parts anew."
        return REPAIR

    def is_column(self, array: str) -> bool:
        return array == LOSS and not self.is_imported

    @property
    def first_dtype(self) -> Dtype:
        """The type in which a new hook is stored, unless its values are too large for it."""
        return "float16" if self.dtype == "mixed" else self.dtype

    def dtype_of(self, extraction: "ExtractionRecord", array: str = "") -> Dtype:
        return "float32" if self.is_column(array) else extraction.dtype or self.first_dtype

    def rows_of(self, part: int) -> range:
        return range(part * self.shard_rows, min((part + 1) * self.shard_rows, self.rows))

    def row_bytes(self, extraction: "ExtractionRecord", array: str) -> int:
        dtype = self.dtype_of(extraction, array)
        return extraction.hooks[array] * np.dtype(dtype).itemsize + SCALE_BYTES * (dtype == "int8")

    def bytes_of(self, extraction: "ExtractionRecord", array: str | None = None) -> int:
        """The size of one array's values, or of all in the extraction."""
        if array is None:
            return sum(self.bytes_of(extraction, name) for name in extraction.hooks)
        if not self.has_rows:
            return 8 * extraction.hooks[array] * (extraction.hooks[array] + 7)
        return self.rows * self.row_bytes(extraction, array)

    @property
    def folder(self) -> str:
        return f"{self.name}/{self.fingerprint}"

    def table_key(self, table: Literal["rows", "sequences"], part: int) -> str:
        return f"data/{self.folder}/{table}/{part:08}.parquet"

    def index_key(self, name: str) -> str:
        return f"data/{self.folder}/index/{name}.parquet"


class Standard(Record):
    """What is subtracted from each coordinate of an int8 hook, and what it is then divided by."""

    mean: str  # little-endian float32, in base64
    deviation: str
    digest: _Digest

    @classmethod
    def of(cls, mean: NDArray[Any], deviation: NDArray[Any]) -> Self:
        written = [base64.b64encode(array.astype("<f4").tobytes()).decode() for array in (mean, deviation)]
        return cls(mean=written[0], deviation=written[1], digest=fingerprint(*written))

    @model_validator(mode="after")
    def _is_intact(self) -> Self:
        if self.digest != fingerprint(self.mean, self.deviation):
            raise ValueError("it does not match its digest")
        return self

    def arrays(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        mean, deviation = (np.frombuffer(base64.b64decode(text), "<f4") for text in (self.mean, self.deviation))
        return mean, deviation


class ExtractionRecord(Record):
    """A set of hooks that are computed and committed together."""

    dataset: str  # NAME/FINGERPRINT
    fingerprint: _Digest
    hooks: dict[_Hook, Annotated[int, Field(gt=0, lt=1 << 31)]]  # their widths
    chunk_rows: Annotated[int, Field(gt=0, lt=1 << 31)]
    source: str | None = None  # a digest of the values, if they were imported
    dtype: Dtype | None = None  # None in 1.x, where it is the dataset's
    standards: dict[str, Standard] = Field(default_factory=dict)  # of each hook that is stored as int8
    cutoffs: dict[str, float] = Field(default_factory=dict)  # the length above which a mean or statistics omit a token

    @model_validator(mode="after")
    def _has_its_standards(self) -> Self:
        for hook, width in self.hooks.items():
            is_int8 = self.dtype == "int8" and (hook != LOSS or self.source is not None)
            if (len(self.standards[hook].arrays()[0]) if hook in self.standards else 0) != width * is_int8:
                raise ValueError(f"the standard of {hook} does not fit its type and width")
        return self

    def stored_width(self, hook: str) -> int:
        return self.hooks[hook] + SCALE_BYTES * (hook in self.standards)

    @property
    def key(self) -> str:
        return f"catalog/{self.dataset}/{self.fingerprint}.json"

    @property
    def mark_key(self) -> str:
        return f"catalog/{self.dataset}/{self.fingerprint}.complete"

    @property
    def group_key(self) -> str:
        return f"data/{self.dataset}/{self.fingerprint}.zarr"

    @property
    def receipts_prefix(self) -> str:
        return f"receipts/{self.dataset}/{self.fingerprint}/"

    @property
    def partial_summaries_prefix(self) -> str:
        return f"data/{self.dataset}/{self.fingerprint}.stats/parts/"

    def claim_key(self, hook: str) -> str:
        return f"catalog/{self.dataset}/{hook}.claim"

    def receipt_key(self, part: int) -> str:
        return f"{self.receipts_prefix}{part:08}.json"

    def array_key(self, hook: str) -> str:
        return f"{self.group_key}/{hook}"

    def shard_key(self, hook: str, part: int) -> str:
        return f"{self.array_key(hook)}/c/{part}/0"

    def summary_key(self, hook: str, part: int | None = None) -> str:
        if part is None:
            return f"data/{self.dataset}/{self.fingerprint}.stats/{hook}.parquet"
        return f"{self.partial_summaries_prefix}{hook}/{part:08}.parquet"


class AnnotationRecord(Record):
    """Columns that were added to a dataset, corrected or dropped. This record commits them, unless it has a `joint`."""

    advice = "Restore it from a copy, or delete it and the later .annotation files and run annotate again."

    dataset: str  # NAME/FINGERPRINT
    number: _Size  # from 1, in the order of writing
    fingerprint: _Digest | Literal[""]  # of its values. One that only drops has none, so that 1.1.0 refuses it
    columns: list[str]
    token_columns: list[str]
    digests: dict[str, str] = Field(default_factory=dict)  # of each field's values; 1.1.0 wrote none
    dropped: list[str] = Field(default_factory=list)  # the fields whose earlier annotations no longer count
    joint: _Digest | None = None  # shared with other datasets' annotations, which one object commits together

    @property
    def key(self) -> str:
        return f"catalog/{self.dataset}/{self.number:08}.annotation"

    @property
    def tables_prefix(self) -> str:
        return f"data/{self.dataset}/annotations/{self.fingerprint}/"

    @property
    def fields(self) -> list[str]:
        return [*self.columns, *map(token_field, self.token_columns)]

    def only(self, field: str) -> Self:
        """As if it held no other field."""
        columns = [name for name in self.columns if name == field]
        token_columns = [name for name in self.token_columns if token_field(name) == field]
        return self.model_copy(update={"columns": columns, "token_columns": token_columns})

    def digest(self, field: str) -> str:
        return self.digests.get(field, self.fingerprint)

    def stored_as(self, field: str) -> str:
        """1.1.0 gave a user's token column `pooled` the name of our own field."""
        return POOLED if field == _USERS_POOLED and not self.digests else field

    def table_key(self, part: int) -> str:
        return f"{self.tables_prefix}{part:08}.parquet"


class Receipt(Record):
    """Written once every shard of a part is. For each hook, `crcs` and `sums` tie each chunk to its place."""

    part: int
    crcs: dict[str, str]
    sums: dict[str, str]
    massive: dict[str, dict[int, tuple[int, int]]] = Field(default_factory=dict)  # tallies, by hook and row

    @classmethod
    def of_part(cls, storage: Storage, key: str, content: bytes | None, part: int, advice: str) -> Self:
        if content is None:
            raise DamagedError(f"{storage.url(key)} is missing. {advice}")
        receipt = cls.decode(storage.url(key), content, advice)
        if receipt.part != part:
            raise DamagedError(f"{storage.url(key)} is a copy of another file. {advice}")
        return receipt


def dataset_key(name: str) -> str:
    return f"catalog/{name}/dataset.json"


def outcome_key(joint: str) -> str:
    return f"outcomes/{joint}"


def pending_key(key: str) -> str:
    """Of the marker that says that an annotation's tables, or an outcome, are not yet committed."""
    return f"{key.removesuffix('/')}.pending"


def removal_key(name: str) -> str:
    return f"removals/{name}"


def token_field(column: str) -> str:
    """The field of a table of sequences that holds a token column, as a list for each sequence."""
    field = f"tokens:{column}"
    return _USERS_POOLED if field == POOLED else field


def token_column(field: str) -> str:
    """The column that a field holds. It undoes `token_field`, and leaves any other name as it is."""
    return "pooled" if field == _USERS_POOLED else field.removeprefix("tokens:")


def vector_key(name: str) -> str:
    return f"vectors/{name}.parquet"


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def check_name(name: str, what: str) -> str:
    """Names become keys, and stand in front of filters."""
    if not is_name(name):
        raise UsageError(
            f"{name!r:.100} cannot name a {what}. Use up to 80 letters, digits, '_', '-' and '.', "
            "starting with a letter or a digit."
        )
    return name
