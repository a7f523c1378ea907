from .copies import Original as Original, StoredRows as StoredRows, read_rows as read_rows
from .edit.annotations import (
    drop_annotations as drop_annotations,
    restore_annotations as restore_annotations,
    write_annotations as write_annotations,
)
from .edit.labelling import Labelling as Labelling
from .edit.matching import (
    INPUT_ROW_KEY as INPUT_ROW_KEY,
    Matcher as Matcher,
    key_field as key_field,
    stored_keys as stored_keys,
)
from .edit.removal import finish_removal as finish_removal, has_files as has_files, remove_dataset as remove_dataset
from .format.arrays import Stored as Stored, Values as Values
from .format.columns import (
    BUILT_IN as BUILT_IN,
    DOCUMENT_KEY as DOCUMENT_KEY,
    SEQUENCE_KEY as SEQUENCE_KEY,
    SPANS as SPANS,
    Columns as Columns,
    for_grouping as for_grouping,
)
from .format.dataset import SEQUENCE_FIELDS as SEQUENCE_FIELDS, Dataset as Dataset
from .format.index import IndexBuilder as IndexBuilder
from .format.layout import (
    INPUT_ROW as INPUT_ROW,
    POOLED as POOLED,
    SCALE_BYTES as SCALE_BYTES,
    VOCABULARY_KEY as VOCABULARY_KEY,
    DatasetRecord as DatasetRecord,
    Dtype as Dtype,
    ExtractionRecord as ExtractionRecord,
    Keep as Keep,
    Precision as Precision,
    Standard as Standard,
    check_name as check_name,
    dataset_key as dataset_key,
    is_name as is_name,
    token_column as token_column,
    token_field as token_field,
    vector_key as vector_key,
)
from .format.massive_tokens import Means as Means, massive_tallies as massive_tallies
from .format.summaries import RowKind as RowKind, Summaries as Summaries, stored_summary as stored_summary
from .format.vocabulary import Vocabulary as Vocabulary, vocabulary as vocabulary, write_vocabulary as write_vocabulary
from .read.cache import load_statistic as load_statistic, save_statistic as save_statistic
from .read.exports import (
    EXPORT_SUFFIXES as EXPORT_SUFFIXES,
    Export as Export,
    Slab as Slab,
    listed_columns as listed_columns,
    slab_pieces as slab_pieces,
    slab_rows as slab_rows,
    table_of as table_of,
    values_of as values_of,
)
from .read.filters import as_sql as as_sql, columns_of as columns_of, names_in as names_in, syntax_tree as syntax_tree
from .read.frames import free_memory as free_memory
from .read.left_out import note_left_out as note_left_out
from .read.pairing import Pairing as Pairing
from .read.pieces import Block as Block, Piece as Piece
from .read.row_columns import RowColumns as RowColumns
from .read.steps import Filter as Filter
from .read.stream import RowStep as RowStep, Stream as Stream
from .read.through import at_coordinate as at_coordinate, before_readout as before_readout
from .selection import Selection as Selection, Selections as Selections, as_list as as_list
from .store import (
    Store as Store,
    dataset_line as dataset_line,
    open_store as open_store,
    store_of as store_of,
    stored_model as stored_model,
)
from .verify import (
    Problem as Problem,
    check_parts as check_parts,
    check_records as check_records,
    check_store as check_store,
    damaged_parts as damaged_parts,
)
from .writing import (
    CHUNK_ROWS as CHUNK_ROWS,
    check_model as check_model,
    claim_hooks as claim_hooks,
    has_sequences as has_sequences,
    is_intact as is_intact,
    new_extraction as new_extraction,
    require_room as require_room,
    widen as widen,
    write_extraction as write_extraction,
    write_mark as write_mark,
    write_part as write_part,
    write_rows as write_rows,
    write_sequences as write_sequences,
    write_store as write_store,
    zarr_documents as zarr_documents,
)
