"""Every command, as the command line and job files see it."""

from actstore.commands.command import Command
from actstore.results import FIGURE_SUFFIXES, TABLE_SUFFIXES, VALUE_SUFFIXES
from actstore.vectors import SUFFIXES as VECTOR_SUFFIXES

_GEOMETRY_FIGURES = ("spiral", "gram", "spectrum", "dct", "measures")

COMMANDS = {
    command.name: command
    for command in (
        Command("demo", "commands:demo", "Try actstore with GPT-2 on a small corpus."),
        Command("extract", "extract:extract_activations", "Run a model over texts and store activations."),
        Command("import", "extract:import_activations", "Store activations that were computed elsewhere."),
        Command("annotate", "commands:annotate", "Add or correct a dataset's columns from a table."),
        Command(
            "copy",
            "extract:copy",
            "Copy a dataset, or some of its sequences, into another store.",
            only_where="Copy only the sequences that pass this DuckDB condition. It can name your own columns, and "
            "sequence, document, text and dataset.",
        ),
        Command("info", "commands:info", "List a store's datasets, or a dataset's hooks."),
        Command("remove", "commands:remove", "Delete a dataset."),
        Command("verify", "commands:verify", "Check every file of a store, and repair damage."),
        Command(
            "query",
            "analyze:query",
            "List rows, or rank them by a vector, a neuron or a row.",
            suffixes=(*TABLE_SUFFIXES, *VALUE_SUFFIXES),
        ),
        Command("analyze cosine", "analyze:cosine", "Measure the mean cosine between rows.", plots=True),
        Command("analyze spectrum", "analyze:spectrum", "Compute singular values.", plots=True),
        Command(
            "analyze reconstruction",
            "analyze:reconstruction",
            "Measure how much the top k principal components explain.",
            plots=True,
            figures=("auto", "layers", "k"),
        ),
        Command("analyze norms", "analyze:norms", "Measure row lengths, and find massive rows.", plots=True),
        Command("analyze features", "analyze:features", "List neurons or SAE features, with examples.", plots=True),
        Command(
            "analyze similarity",
            "analyze:similarity",
            "Compare hooks or models by linear CKA.",
            plots=True,
            figures=("heatmap", "differences"),
        ),
        Command("analyze pca", "analyze:pca", "Map rows to their top two principal components.", plots=True),
        Command("analyze tsne", "analyze:tsne", "Make a t-SNE map for each hook.", plots=True),
        Command(
            "analyze geometry",
            "analyze:geometry",
            "Measure how the model represents position.",
            plots=True,
            figures=_GEOMETRY_FIGURES,
        ),
        Command(
            "analyze contexts",
            "analyze:contexts",
            "Measure how windows cluster by a column.",
            plots=True,
            figures=("gram", "measures"),
        ),
        Command(
            "analyze heads",
            "analyze:heads",
            "Find induction, previous-token and duplicate-token heads.",
            plots=True,
        ),
        Command(
            "analyze attention",
            "analyze:attention",
            "Show attention weights for one text.",
            plots=True,
            figures=("heatmap", "lines"),
        ),
        Command("plot", "plots:plot", "Draw saved results in one figure.", suffixes=FIGURE_SUFFIXES),
        Command("vector make", "commands:make_vector", "Make a vector from a dataset and its baselines."),
        Command("vector tokens", "analyze:nearest_tokens", "List the tokens nearest to a vector."),
        Command("vector list", "commands:list_vectors", "List a store's vectors."),
        Command(
            "vector export",
            "commands:export_vector",
            "Write a vector to a file.",
            suffixes=VECTOR_SUFFIXES,
        ),
        Command("vector import", "commands:import_vector", "Add a vector from a file to a store."),
        Command("vector remove", "commands:remove_vector", "Delete a vector."),
        Command("steer", "interventions:steer", "Generate plain and steered text side by side."),
        Command("sweep", "interventions:sweep", "Compare steering at several layers and coefficients.", plots=True),
        Command("classify", "classifiers:classify", "Score or classify texts with a vector.", plots=True),
        Command("probe", "classifiers:probe", "Train a linear probe at each hook.", plots=True),
        Command("report", "pages:report", "Write an overview of a store as one HTML file.", suffixes=(".html",)),
        Command("explore", "commands:explore", "Look through a store in your browser.", serves=True),
        Command("job run", "jobs:run_job", "Run a job file on this machine.", also_reads="jobs:paths_of_job"),
        Command("job submit", "jobs:submit_job", "Run a job file on a Ray cluster.", also_reads="jobs:paths_of_job"),
        Command("job list", "jobs:list_jobs", "List a cluster's jobs."),
        Command("job status", "jobs:job_status", "Show a job's step, progress and time left."),
        Command("job logs", "jobs:job_logs", "Print a job's log."),
        Command("job stop", "jobs:stop_job", "Stop a job. Submit it again to resume it."),
    )
}

STEPS = {name: command for name, command in COMMANDS.items() if not (name.startswith("job ") or command.serves)}

GROUPS = {
    "analyze": "Analyse cosines, norms, spectra, features, similarity, PCA, t-SNE, geometry and attention.",
    "vector": "Make, inspect, export and import feature vectors.",
    "job": "Run a file of commands, on this machine or on a cluster.",
}
