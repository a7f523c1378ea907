from .attention_maps import TERMS as TERMS, attention as attention
from .cka import similarity as similarity
from .components import pca as pca
from .context_clusters import contexts as contexts
from .coordinates import features as features
from .cosine_bias import cosine as cosine, cosine_result as cosine_result
from .decomposition import (
    BY_POSITION as BY_POSITION,
    BY_SEQUENCE as BY_SEQUENCE,
    Decomposition as Decomposition,
    decompose as decompose,
    unit_rows as unit_rows,
)
from .feature_vectors import (
    Component as Component,
    Method as Method,
    MovedModel as MovedModel,
    feature_vector as feature_vector,
    mean_row_lengths as mean_row_lengths,
    model_of as model_of,
    term_of as term_of,
    with_means as with_means,
)
from .head_scores import SCORES as SCORES, heads as heads
from .nearest import nearest_tokens as nearest_tokens
from .position_geometry import LOW_FREQUENCIES as LOW_FREQUENCIES, frequencies as frequencies, geometry as geometry
from .provenance import (
    Digests as Digests,
    identities as identities,
    selection_of as selection_of,
    shared_hook as shared_hook,
    splits_texts as splits_texts,
    whole_texts as whole_texts,
)
from .queries import query as query
from .reconstructions import reconstruction as reconstruction
from .row_norms import norms as norms
from .scores import along as along, score_rows as score_rows
from .spectra import spectrum as spectrum, spectrum_result as spectrum_result
from .subjects import (
    PLACE as PLACE,
    analysed as analysed,
    at_hooks_of as at_hooks_of,
    frame as frame,
    numbered as numbered,
    pooled as pooled,
    side_by_side as side_by_side,
    unlike_rows as unlike_rows,
    unnumbered as unnumbered,
)
from .tsne_maps import tsne as tsne
