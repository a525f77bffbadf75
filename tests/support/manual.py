"""Running the examples of a page of the manual."""

import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```$", re.M | re.S)


def is_example(language, notes):
    return language in ("python", "sh") and "no-run" not in notes and "title=" not in notes


def has_examples(page):
    return any(is_example(language, notes) for language, notes, _ in BLOCK.findall(page.read_text()))


def run_examples(page):
    """Run the page's blocks in order, in the working folder."""
    for language, notes, code in BLOCK.findall(page.read_text()):
        if title := re.search(r'title="([^"]+)"', notes):
            Path(title[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(title[1]).write_text(code)
        elif is_example(language, notes):
            Path("example.py").write_text(code)
            # Exit code 1 is a missed gate. Any line that ends with a higher one ends the block.
            shell = ["bash", "-c", f"trap 'code=$?; [ $code -le 1 ] || exit $code' ERR\n{code}"]
            command = [sys.executable, "example.py"] if language == "python" else shell
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode in ((0,) if language == "python" else (0, 1)), f"{code}\n{done.stderr}"
            assert "Traceback" not in done.stderr, f"{code}\n{done.stderr}"
