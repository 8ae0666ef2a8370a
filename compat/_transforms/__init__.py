"""A file for each transform, named after it and written once for all modes.

To add one, start from `checkify.py`, which is short and whole. Name it in `compat/__init__.pyi`
and, for the tools, in `compat/_tools/api_names.py`. What it shares with others goes in `_shared/`.
"""
