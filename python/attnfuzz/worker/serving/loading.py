"""Finds the callable that a target names."""

from __future__ import annotations

import dataclasses
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Callable

from attnfuzz.declaration import suggestion
from attnfuzz.worker import StartError
from attnfuzz.worker.serving.arrays import missing_package
from attnfuzz.worker.serving.failures import one_line
from attnfuzz.worker.serving.user_files import PACKAGE, is_installed, is_users
from attnfuzz.worker.signature.parameters import declared_parameters, is_autograd_function


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    function: Callable[..., Any]
    module: ModuleType
    imports: str  # Source that defines `module`. It is what ran here, and what a reproducer runs.
    attribute: str  # Source that, after "module.", gives the function.
    package: str | None = None  # An adapter's library.

    @property
    def file(self) -> str:
        """A module that an extension made has no file, and goes by its package's. One built into Python gives ""."""
        package = sys.modules.get(self.module.__name__.partition(".")[0])
        file = getattr(self.module, "__file__", None) or getattr(package, "__file__", None)
        return os.path.abspath(file) if file else ""


def adapters() -> dict[str, dict[str, str]]:
    index: dict[str, dict[str, str]] = json.loads((PACKAGE / "adapters" / "index.json").read_text(encoding="utf-8"))
    return index


def is_usable(adapter: dict[str, str]) -> bool:
    """A package that is only a folder of others is not the library, unless the library is built that way."""
    spec = importlib.util.find_spec(adapter["package"])
    return spec is not None and (spec.origin is not None or "namespace" in adapter)


def version_of(module_name: str) -> str | None:
    """The version of the package that holds a module which has been imported."""
    package = module_name.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", None)
    try:
        return str(version or importlib.metadata.version(package))
    except importlib.metadata.PackageNotFoundError:
        return None


def _require_release(name: str, adapter: dict[str, str]) -> None:
    """An older one lacks the call, or means something else by it, and would be blamed for that."""
    version, since = version_of(adapter["package"]) or "", adapter.get("since", "")
    found, needed = ([int(number) for number in re.findall(r"\d+", text)[:3]] for text in (version, since))
    if any(found) and found < needed:  # A build from source may say 0.0.0.
        raise StartError(f"{name} needs {adapter['package']} {since} or later, but {sys.executable} has {version}")


class _FreshLoader(importlib.machinery.SourceFileLoader):
    """Writes no bytecode, and reads none that is older than the source. Python's own check misses a quick edit."""

    def get_code(self, fullname: str) -> CodeType | None:
        cached = importlib.util.cache_from_source(self.path)
        if os.path.exists(cached) and os.stat(cached).st_mtime_ns > os.stat(self.path).st_ctime_ns:
            return super().get_code(fullname)
        return self.source_to_code(self.get_data(self.path), self.path)

    def set_data(self, *_: Any, **__: Any) -> None:
        pass


def keep_user_code_fresh() -> None:
    """Loads all source but that of Python and its installed packages through _FreshLoader."""
    machinery = importlib.machinery
    standard = Path(os.__file__).parent
    find = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_FreshLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def hook(folder: str) -> Any:
        if is_installed(folder) or Path(folder).is_relative_to(standard):
            raise ImportError("left to the usual loader")
        return find(folder)

    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()


def _module_imports(name: str, folder: Path | None) -> str:
    search = f"import sys\n\nsys.path.insert(0, {str(folder)!r})\n" if folder else "\n"
    return f"import importlib\n{search}module = importlib.import_module({name!r})\n"


def _file_imports(path: Path) -> str:
    if not path.is_file():
        raise StartError(f"{path}: no such file")
    if (path.parent / "__init__.py").exists() and re.search(rb"^\s*from\s+\.", path.read_bytes(), re.MULTILINE):
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        dotted = ".".join(path.relative_to(root).with_suffix("").parts)
        return _module_imports(dotted.removesuffix(".__init__"), root)
    name = path.stem.replace(".", "_")
    if name in sys.modules:
        name += "_kernel"
    return (
        "import sys\nimport types\n\n"
        f"sys.path.insert(0, {str(path.parent)!r})\n"
        f"module = sys.modules[{name!r}] = types.ModuleType({name!r})\n"
        f"module.__file__ = {str(path)!r}\n"
        'with open(module.__file__, "rb") as file:\n'
        '    exec(compile(file.read(), module.__file__, "exec", dont_inherit=True), vars(module))\n'
    )


def _named_imports(name: str) -> str:
    """Looks in the working folder first, as `python -m` does, and then wherever this Python finds the module."""
    package = name.partition(".")[0]
    local = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if local is not None and (local.origin is not None or spec is None):
        return _module_imports(name, Path.cwd())
    if spec is None:
        raise StartError(
            f"no module '{package}' in {os.getcwd()} or for {sys.executable}: pass --python with a Python that has it"
        )
    home = Path(spec.origin).parents[spec.submodule_search_locations is not None] if spec.origin else None
    return _module_imports(name, None if home is None or is_installed(str(home)) else home)


def _import_failure(place: str, error: BaseException) -> StartError:
    """Names the last line of the user's own code that ran."""
    own = [f for f in traceback.extract_tb(error.__traceback__) if os.path.isfile(f.filename) and is_users(f.filename)]
    where, cause = "", one_line(error)
    if isinstance(error, SyntaxError) and error.filename:
        where, cause = f"{error.filename}, line {error.lineno}: ", f"{type(error).__name__}: {error.msg}"
    elif own:
        where = f"{own[-1].filename}, line {own[-1].lineno}: "
    if isinstance(error, ModuleNotFoundError):
        cause += f" (in {sys.executable}; pass --python with a Python that has it)"
    return StartError(f"cannot import {place}: {where.removeprefix(place + ', ')}{cause}")


def _instance(kind: type, source: str) -> Any:
    try:
        return kind()
    except Exception as error:
        raise StartError(
            f"{source}() fails ({one_line(error)}): make an instance at the top level of the module, and name that"
        ) from error


def _is_method(member: object) -> bool:
    return inspect.isfunction(member) and any(parameter.name == "self" for parameter in declared_parameters(member))


def _lookup(module: ModuleType, place: str, attribute: str) -> tuple[Any, str]:
    """The callable and its source. A class stands for an instance made without arguments."""
    value: Any = module
    source = ""
    for part in attribute.split("."):
        if not part.isidentifier() or not hasattr(value, part):
            public = [name for name in dir(value) if not name.startswith("_") and callable(getattr(value, name, None))]
            own = [name for name in public if getattr(getattr(value, name), "__module__", "") == module.__name__]
            hint = suggestion(part, public) or (f"; it defines {', '.join(own[:12])}" if own else "")
            raise StartError(f"{place} has no '{source}{part}'{hint}")
        member = inspect.getattr_static(value, part, None)
        if is_autograd_function(value) and part == "forward":
            part = "apply"
        elif inspect.isclass(value) and _is_method(member):
            value, source = _instance(value, source[:-1]), source[:-1] + "()."
        value, source = getattr(value, part), f"{source}{part}."
    if is_autograd_function(value):
        return value.apply, source + "apply"
    if inspect.isclass(value):
        value, source = _instance(value, source[:-1]), source[:-1] + "()."
    if not callable(value):
        raise StartError(f"{place}:{attribute} is a {type(value).__name__}, which cannot be called")
    return value, source[:-1]


def load(name: str) -> Target:
    """Takes "file.py:function", "package.module:Class.method" or an adapter's name."""
    adapter = adapters().get(name)
    if adapter is not None and not is_usable(adapter):
        raise StartError(f"{name}: {missing_package(adapter['package'], adapter['install'])}")
    place, _, attribute = (adapter["target"] if adapter else name).rpartition(":")
    if not place or not attribute:
        raise StartError(
            f"'{name}' is no bundled adapter, file.py:function or package.module:function{suggestion(name, adapters())}"
        )
    if adapter is not None:
        imports = _module_imports(place, None)
    elif place.endswith(".py") or os.sep in place:
        imports = _file_imports(Path(os.path.abspath(place)))
    else:
        imports = _named_imports(place)
    scope: dict[str, Any] = {}
    try:
        exec(imports, scope)
    except (Exception, SystemExit) as error:
        raise _import_failure(name if adapter else place, error) from error
    if adapter is not None:
        _require_release(name, adapter)
    function, source = _lookup(scope["module"], place, attribute)
    return Target(name, function, scope["module"], imports, source, adapter["package"] if adapter else None)
