name: latest

# A new JAX can break every Flax overnight. This shows it before a user does.
on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  latest:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install tox tox-uv
      - run: tox --skip-missing-interpreters false -e latest
