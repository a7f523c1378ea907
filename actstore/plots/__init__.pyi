from .colorings import Coloring as Coloring, as_text as as_text, is_numbers as is_numbers, makes_colors as makes_colors
from .figures import plot as plot
from .maps import map_data as map_data
from .pages import image as image, render as render
from .planes import passage_of as passage_of, plane as plane
from .scripts import map_script as map_script
from .style import short as short
