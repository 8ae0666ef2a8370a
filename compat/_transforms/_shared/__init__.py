"""What transforms have in common: a folder for each family, and a file for what cuts across."""
