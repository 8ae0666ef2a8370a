"""One module per subcommand, each with `HELP`, `add_arguments(parser)` and `run(args)`.

A module imports what does the work inside `run`, so that `compat --help` answers at once.
"""
