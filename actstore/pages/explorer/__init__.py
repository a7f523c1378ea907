"""The explorer: a local web server, the processes that answer its requests, and the page in static/."""
