"""
Keeps compiled code between runs, in a folder of the user's own, with a checksum for each file.

Each graph has a folder. CPU code is kept as one library, which loads in milliseconds. Torch's own cache answers only
once the compiler is imported and has traced the graph again, which takes seconds.
"""

import hashlib
import importlib.machinery
import importlib.util
import os
import shutil
import stat
import sys
from pathlib import Path

import torch as th
from filelock import FileLock
from torch import fx
from torch._inductor import config

from sb3_qext.compile.precision import processor
from sb3_qext.compile.tracing import Code
from sb3_qext.core.files import atomic_writer

_LIBRARY = "library" + importlib.machinery.EXTENSION_SUFFIXES[-1]
_CHECKSUMS = "checksums.txt"


def code_for(graph: fx.GraphModule, inputs: list[th.Tensor]) -> Code:
    """Load the graph's code, or compile it."""
    folder = folder_for(graph, inputs)
    library = folder / _LIBRARY if _may_be_kept_as_library(graph, inputs) else None
    with FileLock(folder.with_suffix(".lock")):  # runs that start together compile once
        _remove_damaged_files(folder)
        if library and library.exists():
            return _load(library)

        from sb3_qext.compile import compiler  # importing it takes a second

        code, built = compiler.compile_graph(graph, inputs, folder / "inductor")
        if library and built:
            shutil.copy(built, library)
            code = _load(library)
            shutil.rmtree(folder / "inductor", ignore_errors=True)
        with atomic_writer(folder / _CHECKSUMS) as file:
            file.write("\n".join(_checksums(folder)).encode())
        return code


def folder_for(graph: fx.GraphModule, inputs: list[th.Tensor]) -> Path:
    """Where the graph's code is kept, once it is built."""
    return private_folder() / _key(graph, inputs)


def is_built(folder: Path) -> bool:
    """Whether a build has finished in a graph's folder."""
    return (folder / _CHECKSUMS).exists()


def has_library(folder: Path) -> bool:
    """Whether that build has left code which loads without the compiler."""
    return is_built(folder) and (folder / _LIBRARY).exists()


def private_folder() -> Path:
    """The cache's folder. Whoever can write to it can run code in this process, so nobody else may have access."""
    folder = (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").expanduser() / "sb3_qext").resolve()
    advice = "Set XDG_CACHE_HOME to a folder of your own"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"the cache {folder} cannot be made ({error.strerror}). {advice}") from error
    if sys.platform != "win32":  # there, a profile is closed to other users, and files have no such modes
        own, parent = folder.stat(), folder.parent.stat()
        is_replaceable = parent.st_mode & stat.S_IWOTH and not parent.st_mode & stat.S_ISVTX
        if own.st_uid != os.geteuid() or parent.st_uid not in (0, os.geteuid()) or is_replaceable:
            raise PermissionError(f"another user can change the cache {folder}. {advice}")
        if own.st_mode & 0o077:
            raise PermissionError(f"the cache {folder} is open to other users. Delete it, to have it made anew")
    return folder


def _may_be_kept_as_library(graph: fx.GraphModule, inputs: list[th.Tensor]) -> bool:
    # A user's own operator may change its meaning and keep its name.
    operators_are_known = all(getattr(node.target, "namespace", "aten") == "aten" for node in graph.graph.nodes)
    caches_are_on = config.fx_graph_cache and not config.force_disable_caches
    return operators_are_known and caches_are_on and all(tensor.is_cpu for tensor in inputs)


def _key(graph: fx.GraphModule, inputs: list[th.Tensor]) -> str:
    """A hash of all that the generated code depends on."""
    storages = [tensor.untyped_storage() for tensor in inputs]
    layouts = [
        (tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset(), storages.index(storage))
        for tensor, storage in zip(inputs, storages, strict=True)
    ]
    sources = [Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("compiler", "kernels", "tensors")]
    versions = sys.version, th.__version__, th.version.git_version, sources
    machine = processor(), th.backends.cpu.get_cpu_capability(), th.get_num_threads()
    settings = _inductor_settings(), th.get_default_dtype(), th.are_deterministic_algorithms_enabled()
    return hashlib.sha256(repr((graph.code, layouts, versions, machine, settings)).encode()).hexdigest()[:32]


def _inductor_settings() -> dict[str, object]:
    """The plain ones that may change the code. Torch's own summary of them, for its keys, imports the compiler."""
    ignored = ("_", *config._cache_config_ignore_prefix)
    plain = {name: value for name, value in config.get_config_copy().items() if isinstance(value, int | float | str)}
    return {name: value for name, value in plain.items() if not name.startswith(ignored)}


def _checksums(folder: Path) -> dict[str, Path]:
    """The files of one graph, each under a line that gives its checksum and its name."""
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != _CHECKSUMS]
    return {f"{hashlib.sha256(file.read_bytes()).hexdigest()} {file.relative_to(folder)}": file for file in files}


def _remove_damaged_files(folder: Path) -> None:
    """Also those of a build that never finished. Loading half a library would crash the process."""
    listing = folder / _CHECKSUMS
    whole = set(listing.read_text("utf-8", "replace").splitlines()) if listing.exists() else set()
    for line, file in _checksums(folder).items():
        if line not in whole:
            file.unlink()


def _load(library: Path) -> Code:
    """Load a library that Inductor has built, and call it as Inductor's own Python wrapper would."""
    # It refuses to load without the address of this function.
    address = th._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    spec = importlib.util.spec_from_file_location(f"sb3_qext_{library.parent.name}.inductor_entry_cpp", library)
    assert spec is not None
    entry = importlib.util.module_from_spec(spec).inductor_entry_cpp
    to_handles = th._C._aoti.unsafe_alloc_void_ptrs_from_tensors
    to_tensors = th._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
    return lambda inputs: to_tensors(entry(to_handles(inputs)))
