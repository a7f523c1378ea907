from .explorer.answering import answer_requests as answer_requests
from .explorer.server import serve as serve
from .reports import report as report
