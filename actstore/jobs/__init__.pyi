from .files import run_job as run_job
from .needs import paths_of_job as paths_of_job
from .submission import (
    job_logs as job_logs,
    job_status as job_status,
    list_jobs as list_jobs,
    stop_job as stop_job,
    submit_job as submit_job,
)
