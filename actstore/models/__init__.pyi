from .chat import (
    TODAY as TODAY,
    ChatTemplate as ChatTemplate,
    Message as Message,
    as_messages as as_messages,
    has_chat_template as has_chat_template,
    read_chat_options as read_chat_options,
    read_template as read_template,
)
from .devices import (
    choose_device as choose_device,
    download as download,
    empty as empty,
    full_float32 as full_float32,
    gpu_fault as gpu_fault,
    half_the_threads as half_the_threads,
    is_out_of_memory as is_out_of_memory,
    upload as upload,
)
from .engines import choose_hooks as choose_hooks, make_engine as make_engine, require_loss as require_loss
from .engines.protocol import Engine as Engine, Pass as Pass, Take as Take
from .grams import gram_for as gram_for
from .heads import Head as Head, load_head as load_head
from .lens import attention_patterns as attention_patterns, run_alone as run_alone
from .model import (
    DEFAULT_MODEL as DEFAULT_MODEL,
    Model as Model,
    find_model as find_model,
    recorded_model as recorded_model,
)
from .packing import lengths_of as lengths_of, positions_in as positions_in
from .precision import (
    PrecisionOption as PrecisionOption,
    Products as Products,
    products_for as products_for,
    settled_precision as settled_precision,
)
from .prompts import (
    PromptForm as PromptForm,
    Wrapping as Wrapping,
    explain_opening as explain_opening,
    prompt_ids as prompt_ids,
)
from .spelling import exact_vocabulary as exact_vocabulary
from .steering.additions import (
    hugging_face_model as hugging_face_model,
    require_steerable as require_steerable,
    steered as steered,
)
from .steering.choosing import (
    Coefficient as Coefficient,
    SteeredHooks as SteeredHooks,
    actions_of as actions_of,
    are_singled_out as are_singled_out,
    intervention_of as intervention_of,
    steered_hooks as steered_hooks,
)
from .steering.generation import Generator as Generator, Prompt as Prompt, forget_generator as forget_generator
from .steering.interventions import Action as Action, At as At, Intervention as Intervention, Mode as Mode
from .steering.sampling import Sampling as Sampling
from .steering.scoring import Passage as Passage, Scorer as Scorer
from .weights import (
    attention_scale as attention_scale,
    gpt2_weights as gpt2_weights,
    input_embeddings as input_embeddings,
)
