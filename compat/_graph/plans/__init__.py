"""The fast paths of the graph functions, for structures that come again and again."""
