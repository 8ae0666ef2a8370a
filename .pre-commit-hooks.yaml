- id: compat-migrate
  name: compat migrate
  description: Rewrite Flax NNX code to use compat, where the source proves it safe.
  entry: compat migrate
  language: python
  types_or: [python, jupyter]
  # One process must see all the files, because the uses of one optimizer can span several.
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
