"""The codes of the findings, and the report that carries them from `audit` to `migrate`."""
