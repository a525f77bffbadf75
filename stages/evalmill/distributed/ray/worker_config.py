"""What a worker is told, from which it builds the same agents and checks as the driver has."""

import dataclasses
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from evalmill._util.hooks import definition_of, module_name_of
from evalmill._version import __version__
from evalmill.config import Settings
from evalmill.config.build import fields_of, flag_of, option_of
from evalmill.config.remote import RemoteSettings
from evalmill.distributed.ray.project_archive import ProjectArchive
from evalmill.errors import UsageError
from evalmill.execute.model_agent import ModelAgent
from evalmill.execute.python_agent import PythonAgent
from evalmill.run.prepared_run import PreparedRun
from evalmill.store.manifest import VariantRecord

_AGENTS_OWN = ("agent", "tools", "mcp_servers", "environment", "user")


@dataclass(frozen=True)
class WorkerConfig:
    settings: bytes
    """Pickled, since users' code in them can be loaded only once their modules can be found."""
    variants: list[VariantRecord]
    runs_agents: bool
    models: list[str]
    tool_keys: dict[str, int | None]
    """The driver's, since a function that was sent without its source has another fingerprint."""
    has_callbacks: bool
    version: str
    import_path: list[str] = dataclasses.field(default_factory=list)
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    working_folder: int | None = None


def agents_travel(work: PreparedRun) -> bool:
    """Others hand over answers or wait for a server, which costs the driver less than asking a worker would."""
    return all(isinstance(agent, ModelAgent | PythonAgent) for agent in work.agents)


def brief(work: PreparedRun, is_local: bool) -> tuple[WorkerConfig, bytes]:
    """The briefing, and the archive of the project's files."""
    runs_agents = agents_travel(work)
    if work.grader.needs_environment and not runs_agents:
        raise UsageError(
            "With --ray, an HTTP agent's environment stays in the driver, where no check can reach it. "
            "Have the check take `state` instead of `environment`, or leave out --ray."
        )
    defaults = Settings()
    staying = ["callbacks", *fields_of(RemoteSettings), *(() if runs_agents else _AGENTS_OWN)]
    settings = dataclasses.replace(work.settings, **{name: getattr(defaults, name) for name in staying})
    tools = work.equipment.tools if work.equipment and runs_agents else {}
    briefing = WorkerConfig(
        _pickled(settings),
        work.variants,
        runs_agents,
        list(work.endpoints),
        {name: tool.key for name, tool in tools.items()},
        bool(work.callbacks),
        __version__,
    )
    if is_local:  # The workers descend from this process, and have its variables and working folder.
        import_path = [os.fspath(Path(entry).absolute()) for entry in sys.path]
        return dataclasses.replace(briefing, import_path=import_path), b""
    with_keys = [*settings.mcp_servers, *work.settings.secret_sources.values()]
    luggage = ProjectArchive(left_out=[*work.order.case_names, *with_keys])
    working = luggage.folders.index(Path.cwd()) if Path.cwd() in luggage.folders else None
    servers = b"".join(Path(file).read_bytes() for file in settings.mcp_servers)
    variables = luggage.variables(briefing.settings + servers, briefing.models)
    return dataclasses.replace(briefing, variables=variables, working_folder=working), luggage.archive


def _pickled(settings: Settings) -> bytes:
    cloudpickle = import_module("ray.cloudpickle")
    code = {
        field: getattr(settings, field.name)
        for field in dataclasses.fields(settings)
        if option_of(field).code
    }
    with ExitStack() as stack:
        for module in _unimportable(list(code.values())):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(settings))
        except Exception:
            for field, value in code.items():
                try:
                    cloudpickle.dumps(value)
                except Exception as error:
                    raise UsageError(
                        f"The {flag_of(field)} cannot be sent to Ray workers: {error}. Make such things inside "
                        "the function, or move it and them to a module, which each worker then imports."
                    ) from error
            raise


def _unimportable(code: object) -> set[ModuleType]:
    """Its modules that were loaded from a path, as test runners do. Their functions go whole, like a script's."""
    if isinstance(code, list | tuple):
        return {module for item in code for module in _unimportable(item)}
    name = module_name_of(definition_of(code))
    if name == "__main__" or name not in sys.modules:
        return set()
    is_found = any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
    return set() if is_found else {sys.modules[name]}
