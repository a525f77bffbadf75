import re
from pathlib import Path

import pyarrow.acero
import pyarrow.compute
from pyarrow import _acero, _compute

from evalmill.aggregate import folds


def test_all_that_is_taken_from_pyarrows_private_modules_is_public():
    homes = {"_acero": (_acero, pyarrow.acero), "_compute": (_compute, pyarrow.compute)}
    used = set(re.findall(r"\b(_acero|_compute)\.(\w+)", Path(folds.__file__).read_text()))
    used |= {("_compute", "MatchSubstringOptions"), ("_compute", "RoundOptions")}
    assert len(used) > 4
    for home, name in used:
        private, public = homes[home]
        assert getattr(private, name) is getattr(public, name)
