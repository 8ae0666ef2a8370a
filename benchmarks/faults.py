"""How often `compat verify` is right, on harmless changes and on seeded faults.

python benchmarks/faults.py OLD_PYTHON [--half first|second]

Each setup is recorded with OLD_PYTHON, which has this project and an older JAX, and verified with
this one. The threshold is fixed on the first half alone.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

PROGRAM = Path(__file__).resolve().with_name("fault_program.py")


class Setup(NamedTuple):
    architecture: str
    width: str
    optimizer: str
    precision: str
    style: str


HALVES = {
    "first": [
        Setup("Mlp", "32", "adam", "float32", "jit"),
        Setup("Mlp", "512", "sgd", "float32", "donated"),
        Setup("Mlp", "128", "sgd", "bfloat16", "eager update"),
        Setup("Conv", "32", "adam", "float32", "jit"),
        Setup("Conv", "8", "sgd", "bfloat16", "jit"),
        Setup("Attention", "32", "slow adam", "float32", "eager update"),
        Setup("Attention", "128", "adam", "bfloat16", "donated"),
        Setup("Recurrent", "128", "sgd", "float32", "jit"),
        Setup("Mlp", "512", "adam", "float32", "jit"),
        Setup("Mlp", "64", "slow adam", "float32", "donated"),
        Setup("Mlp", "256", "adam", "bfloat16", "jit"),
        Setup("Conv", "64", "sgd", "float32", "donated"),
        Setup("Conv", "16", "adam", "float32", "eager update"),
        Setup("Attention", "128", "adam", "float32", "jit"),
        Setup("Attention", "32", "sgd", "bfloat16", "jit"),
        Setup("Recurrent", "64", "adam", "bfloat16", "eager update"),
    ],
    "second": [
        Setup("Mlp", "16", "sgd", "float32", "jit"),
        Setup("Mlp", "16", "slow adam", "float32", "donated"),
        Setup("Mlp", "1024", "adam", "float32", "donated"),
        Setup("Mlp", "384", "adam", "bfloat16", "eager update"),
        Setup("Mlp", "1024", "slow adam", "bfloat16", "jit"),
        Setup("Conv", "24", "adam", "float32", "donated"),
        Setup("Conv", "48", "adam", "float32", "donated"),
        Setup("Conv", "24", "slow adam", "bfloat16", "eager update"),
        Setup("Attention", "16", "slow adam", "float32", "eager update"),
        Setup("Attention", "64", "sgd", "float32", "jit"),
        Setup("Attention", "96", "adam", "float32", "jit"),
        Setup("Attention", "64", "slow adam", "bfloat16", "donated"),
        Setup("Recurrent", "32", "slow adam", "float32", "jit"),
        Setup("Recurrent", "16", "slow adam", "float32", "donated"),
        Setup("Recurrent", "32", "adam", "bfloat16", "donated"),
        Setup("Recurrent", "256", "sgd", "bfloat16", "jit"),
    ],
}
HARMLESS = ("none", "remat", "rows reversed", "last bits")
_IN_ANY = ("lost stop_gradient", "lost clip", "lost decay")
FAULTS = {
    "float32": (*_IN_ANY, "rate 1%", "late rate 5%", "exact GELU"),
    "bfloat16": (*_IN_ANY, "rate 5%", "late rate halved"),  # One operation rounds by 0.4%.
}


def verdicts(old_python: str, setup: Setup) -> dict[str, dict]:
    with tempfile.TemporaryDirectory() as folder:
        file, program = Path(folder) / "run.rec", [str(PROGRAM), *setup]
        record = [old_python, "-m", "compat", "record", f"--output={file}", *program, "none"]
        subprocess.run(record, capture_output=True, check=True)
        verify = [sys.executable, "-m", "compat", "verify", f"--against={file}", "--format=json"]
        return {
            change: json.loads(
                subprocess.run([*verify, *program, change], capture_output=True).stdout
            )
            for change in (*HARMLESS, *FAULTS[setup.precision])
        }


def row(setup: Setup, found: dict[str, dict]) -> str:
    faults = FAULTS[setup.precision]
    passed = [change for change in HARMLESS if found[change]["outcome"] in ("same", "rounding")]
    caught = [change for change in faults if found[change]["outcome"] == "different"]
    wrong = [f"{c}: {found[c]['outcome']}" for c in found if c not in (*passed, *caught)]
    ratio = max(found[change]["largest_ratio"] or 0 for change in HARMLESS)
    cells = [", ".join(setup), f"{len(passed)} of {len(HARMLESS)}", f"{ratio:.1f}"]
    cells += [f"{len(caught)} of {len(faults)}", "; ".join(wrong)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("old_python")
    parser.add_argument("--half", choices=HALVES, default="second")
    args = parser.parse_args()
    print("| Setup | Harmless passed | Their largest ratio | Faults found | Wrong |")
    print("|---|--:|--:|--:|---|")
    with ThreadPoolExecutor(2) as pool:
        setups = HALVES[args.half]
        results = pool.map(functools.partial(verdicts, args.old_python), setups)
        for setup, found in zip(setups, results, strict=True):
            print(row(setup, found), flush=True)


if __name__ == "__main__":
    main()
