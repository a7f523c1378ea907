"""Files and Python objects, read as batches of documents. The manual page is docs/inputs.md."""

from actstore.extract.inputs.documents import Corpus, Documents, read_table
from actstore.extract.inputs.paths import Format
from actstore.extract.inputs.picking import Kind
from actstore.extract.inputs.structured import Structured

__all__ = ["Corpus", "Documents", "Format", "Kind", "Structured", "read_table"]
