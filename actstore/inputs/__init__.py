"""Files and Python objects, read as batches of documents. The manual page is docs/inputs.md."""

from actstore.inputs.documents import Corpus, Documents, read_table
from actstore.inputs.paths import Format
from actstore.inputs.picking import Kind
from actstore.inputs.structured import Structured

__all__ = ["Corpus", "Documents", "Format", "Kind", "Structured", "read_table"]
