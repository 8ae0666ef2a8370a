name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  environments:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - id: list
        name: Read the matrix from tox.ini
        run: |
          pip install tox
          names=$( (tox list -d --no-desc; echo lint) | jq -R . | jq -cs .)
          echo "names=$names" >> "$GITHUB_OUTPUT"

  tox:
    needs: environments
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        name: ${{ fromJSON(needs.environments.outputs.names) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.11
            3.12
            3.14
            3.13
      - run: pip install tox tox-uv
      - name: Build the environments that the migration and checkpoint tests start from
        if: startsWith(matrix.name, 'py313-flax0.12.12')
        run: tox --notest -e py311-flax0.10.7-jax0.6.2,py310-flax0.10.2-jax0.4.35-lowest
      - run: tox --skip-missing-interpreters false -e ${{ matrix.name }}
