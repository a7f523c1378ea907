from .explorer.answering import answer_requests as answer_requests
from .explorer.features import given_sae as given_sae
from .explorer.server import serve as serve
from .explorer.transcript import GivenSae as GivenSae
from .reports import report as report
