from .annotation import annotate as annotate
from .command import Command as Command, Opener as Opener
from .exploring import explore as explore
from .paths import (
    Change as Change,
    NamedPath as NamedPath,
    Role as Role,
    check_outputs as check_outputs,
    paths_of as paths_of,
    with_paths as with_paths,
)
from .table import COMMANDS as COMMANDS, GROUPS as GROUPS, STEPS as STEPS
from .tour import demo as demo
from .upkeep import info as info, remove as remove, verify as verify
from .vectors import (
    export_vector as export_vector,
    import_vector as import_vector,
    list_vectors as list_vectors,
    make_vector as make_vector,
    remove_vector as remove_vector,
)
