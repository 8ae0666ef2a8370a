"""Starting and patching the user's program."""
