"""What a trace rests on besides its arguments, found by watching the function run.

A `Watch` hears of each Python call in the thread (`call_hooks`). For each of the user's
functions that runs, its `Reach` follows the names that the function reads (`names`), one `Link`
at a time. Afterwards the links that matter become the `Checks` of its `Traces`.
"""
