from .conversations import REASONING_FIELDS as REASONING_FIELDS, USUAL_ROLES as USUAL_ROLES
from .documents import Corpus as Corpus, Documents as Documents, read_table as read_table, written_rows as written_rows
from .paths import (
    Format as Format,
    exists as exists,
    find_files as find_files,
    local_files as local_files,
    unreadable as unreadable,
)
from .picking import InputKind as InputKind
from .records import check_unicode as check_unicode, fold as fold
from .spool import Spool as Spool
from .structured import Structured as Structured
from .text_column import USUAL_NAMES as USUAL_NAMES
from .values import WHITE_SPACE as WHITE_SPACE
