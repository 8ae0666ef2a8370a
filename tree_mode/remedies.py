"""The keywords that lift a rule, for the messages of all of them."""

GRAPH_KEYWORD = "`graph=True`"
LEGACY_KEYWORDS = "`graph=True, graph_updates=True`"
