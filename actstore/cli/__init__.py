"""The command line. It parses, calls and prints; the commands themselves are in `actstore.commands.table`."""
