"""Coverage-guided fuzzing of evalmill's parsers with atheris, one target at a time.

    python tests/fuzz/run.py [TARGET...] [--seconds N]
    python tests/fuzz/run.py TARGET --replay FILE

With no target, it runs them all. Atheris, each target's corpus and the inputs that failed are kept in .envs/fuzz.
An input fails if its target raises, or takes over 10 seconds or 1 GB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
HOME = TESTS.parent / ".envs" / "fuzz"
IN_MEMORY = Path("/dev/shm")
ATHERIS = "atheris==3.0.0"
CAPS = ("-timeout=10", "-rss_limit_mb=1024", "-malloc_limit_mb=1024")

sys.path[:1] = [str(TESTS), str(HOME / "site")]

from fuzz.targets import all_targets  # noqa: E402


def fuzz(name, seconds):
    """Never returns: the fuzzer ends the process."""
    import atheris

    with atheris.instrument_imports(include=["evalmill", "evalmill_pipeline"]):
        check, seeds, words, longest = all_targets()[name]
        corpus, dictionary = HOME / name, HOME / f"{name}.dict"
        corpus.mkdir(exist_ok=True)
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
        spelt = ("".join(f"\\x{byte:02x}" for byte in word) for word in words or [b" "])
        dictionary.write_text("".join(f'"{word}"\n' for word in spelt))
        files = (f"-dict={dictionary}", f"-artifact_prefix={HOME}/{name}-", str(corpus))
        effort = (f"-max_total_time={seconds}", f"-max_len={longest}", "-print_final_stats=1", "-verbosity=0")
        atheris.Setup([name, *CAPS, *effort, *files], check)
        atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=int, default=180, help="for each target")
    parser.add_argument("--replay", type=lambda name: Path(name).read_bytes(), help="an input that failed")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        fuzz(*options.targets, options.seconds)
    targets = all_targets()
    if not targets.keys() >= set(options.targets):
        parser.error(f"The targets are: {' '.join(targets)}")
    if not (HOME / "site" / "atheris").exists():
        install = ["uv", "pip", "install", "--python", sys.executable, "--target", HOME / "site", ATHERIS]
        subprocess.run([sys.executable, "-m", *install], check=True)
    failed = []
    for name in options.targets or targets:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory(dir=IN_MEMORY if IN_MEMORY.is_dir() else None) as scratch:
            os.chdir(scratch)
            child = [
                sys.executable,
                TESTS / "fuzz" / "run.py",
                "--child",
                name,
                f"--seconds={options.seconds}",
            ]
            if options.replay is not None:
                targets[name].check(options.replay)
            elif subprocess.run(child, check=False).returncode:
                failed.append(name)
    sys.exit(f"Failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
