"""What a worker on another machine lacks: the users' project files, and the variables that their code reads."""

import io
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from evalmill._util.redaction import redact_json
from evalmill._util.terminal import say
from evalmill.errors import UsageError
from evalmill.store.manifest import MANIFEST

MAX_BYTES = 100 << 20
MAX_FILES = 20_000

_NOT_PROJECT = ("__pycache__", "node_modules", "site-packages", "dist-packages")
_MARKS_OF_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
_KEY_FILE = re.compile(
    r"^\.|\.(env|key|p12|pem|pfx)$|secret|credential|passw|^id_[a-z0-9]+$|^(api.?)?(key|token)s?(\.|$)", re.I
)

_NAME = re.compile(rb"[A-Z][A-Z0-9_]+")
_OF_PROVIDERS = re.compile(r".*_(API_(KEY|BASE|VERSION)|BASE_URL)|(OPENAI|ANTHROPIC|LITELLM)_.*")
_OF_THE_MACHINE = re.compile(
    r"(RAY|LD|LC|XDG|SSH|CUDA|CONDA|SLURM)_.*|PYTHON.*"
    r"|PATH|HOME|USER|LOGNAME|HOSTNAME|SHELL|TERM|LANG|PWD|TMPDIR|TEMP|TMP|VIRTUAL_ENV"
)
_PREFIXES = {"bedrock": "AWS", "sagemaker": "AWS", "vertex_ai": "VERTEX"}


class ProjectArchive:
    """A zip archive with a numbered folder for each of the project's, and the upper-case names in its code."""

    def __init__(self, left_out: Iterable[str]) -> None:
        self._left_out = {Path(name).resolve() for name in left_out}
        self._names: set[bytes] = set()
        self._bytes = 0
        self.folders = _folders_with_code()
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for number, folder in enumerate(self.folders):
                for path in self._files(folder):
                    self._add(archive, path, f"{number}/{path.relative_to(folder).as_posix()}", folder)
        self.archive = packed.getvalue()

    def variables(self, settings: bytes, models: Iterable[str]) -> dict[str, str]:
        """The providers', and those that the code or the pickled settings name. Other secrets stay here."""
        names = self._names.union(_NAME.findall(settings))
        providers = (name.partition("/")[0] for name in models)
        prefixes = tuple(_PREFIXES.get(provider, provider.upper()) for provider in providers)
        return {
            name: value
            for name, value in os.environ.items()
            if (name.encode() in names or name.startswith(prefixes) or _OF_PROVIDERS.fullmatch(name))
            and not _OF_THE_MACHINE.fullmatch(name)
        }

    def _files(self, folder: Path) -> Iterator[Path]:
        for parent, subfolders, names in os.walk(folder):
            subfolders[:] = [name for name in subfolders if self._is_wanted_folder(Path(parent, name))]
            for path in (Path(parent, name) for name in names):
                if path.is_file() and not (_may_hold_keys(path) or path in self._left_out):
                    yield path

    @staticmethod
    def _is_wanted_folder(path: Path) -> bool:
        if path.name.startswith(".") or path.name in _NOT_PROJECT:
            return False
        is_run = (path / MANIFEST).exists() and (path / "checkpoint").exists()
        return not (is_run or any((path / mark).exists() for mark in _MARKS_OF_ENVIRONMENTS))

    def _add(self, archive: zipfile.ZipFile, path: Path, name: str, folder: Path) -> None:
        self._bytes += path.stat().st_size
        if self._bytes > MAX_BYTES or len(archive.filelist) >= MAX_FILES:
            raise UsageError(
                f"{folder} is too much to send to the Ray workers: over {MAX_BYTES >> 20} MB or {MAX_FILES:,} "
                "files. Keep your code in a folder of its own, or install it on the cluster's machines."
            )
        data = path.read_bytes()
        if redact_json(data) != data:
            say(f"{path} holds a secret, so it is not sent to the Ray workers. Use an environment variable.")
            return
        archive.writestr(name, data)
        if path.suffix == ".py":
            self._names.update(_NAME.findall(data))


def _may_hold_keys(path: Path) -> bool:
    return path.suffix != ".py" and _KEY_FILE.search(path.name) is not None


def _folders_with_code() -> list[Path]:
    """Those on the import path that modules have come from, installed packages aside."""
    installed = tuple(Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix))
    homes = set(map(_home_of, list(sys.modules.items())))
    ours = {_home_of((name, sys.modules[name])) for name in ("evalmill", "evalmill_pipeline")}
    return [
        folder
        for folder in dict.fromkeys(Path(entry).resolve() for entry in sys.path)
        if folder in homes - ours
        and folder.name not in ("bin", "Scripts")
        and not (set(folder.parts) & set(_NOT_PROJECT) or any(map(folder.is_relative_to, installed)))
    ]


def _home_of(named: tuple[str, object]) -> Path | None:
    """The folder that a module was imported from."""
    name, module = named
    if not isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
        return None
    parents = Path(file).absolute().parents
    depth = name.count(".") + (Path(file).stem == "__init__")
    return parents[depth].resolve() if depth < len(parents) else None


def unpack(archive: bytes, into: Path, working: int | None) -> None:
    """On a worker. `working` numbers the folder that is the driver's working one."""
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(into)
    sys.path[:0] = map(str, sorted(into.iterdir(), key=lambda folder: int(folder.name)))
    if working is not None and (into / str(working)).is_dir():
        os.chdir(into / str(working))
