from .bars import Advance as Advance, listener as listener, progress as progress
from .dashboard import jobs_client as jobs_client
from .executor import Executor as Executor
from .ray_internals import (
    keep_working_folder_from_workers as keep_working_folder_from_workers,
    thread_limit_of_node as thread_limit_of_node,
)
from .schedulers import stretches as stretches
from .session import ray_session as ray_session
from .signals import sigterm_interrupts as sigterm_interrupts
