"""A graph that was compiled before is loaded without the compiler, and never gets code that is not its own."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch as th
from torch._inductor import codecache, config, cpu_vec_isa

from sb3_qext.compile import EagerFallbackWarning, cache, compiler
from sb3_qext.compile.rewrites import rewritten
from sb3_qext.compile.tracing import trace
from tests.compile import functions

PROGRAM = """
import sys
from sb3_qext import DoubleDQN

model = DoubleDQN("MlpPolicy", "CartPole-v1", learning_starts=80, compile_update=True, seed=0, device="cpu").learn(120)
assert model.is_compiled
print(model.policy.parameters_to_vector().tobytes().hex(), "torch._inductor.lowering" in sys.modules)
"""


TRIPLE = """
import torch as th
from tests.compile.functions import compiled

print(compiled(lambda x: (x * 3,), th.arange(4.0))[0].tolist())
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="files have no owner's number or mode there")


def compiled(function, *arguments):
    return functions.compiled(function, *arguments)[0].tolist()


def triple(x):
    return (x * 3,)


@pytest.fixture
def compilations(monkeypatch):
    """The graphs that reach the compiler after ``triple`` has been compiled for four floats."""
    compiled(triple, th.ones(4))
    graphs, original = [], compiler.compile_graph
    monkeypatch.setattr(
        compiler, "compile_graph", lambda *arguments: graphs.append(arguments[0]) or original(*arguments)
    )
    return graphs


def test_a_graph_is_compiled_only_once(compilations):
    assert compiled(triple, th.arange(4.0)) == [0, 3, 6, 9]
    assert not compilations


def test_a_later_process_trains_the_same_weights_without_importing_the_compiler():
    first, second = (subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() for _ in range(2))
    assert second == [first[0], "False"]


@pytest.mark.usefixtures("compilations")
def test_other_constants_shapes_types_and_strides_get_their_own_code():
    assert compiled(lambda x: (x * 3.000001,), th.ones(4)) == (th.ones(4) * 3.000001).tolist()
    assert compiled(triple, th.arange(5.0)) == [0, 3, 6, 9, 12]
    assert compiled(triple, th.arange(4)) == [0, 3, 6, 9]
    assert compiled(triple, th.arange(8.0)[::2]) == [0, 6, 12, 18]


def test_tensors_that_share_memory_do_not_get_the_code_of_separate_ones():
    def add_and_read(written, read):
        def function(x):
            written.add_(x)
            return (read * x,)

        return compiled(function, th.ones(()))

    shared = th.zeros(2)
    assert add_and_read(th.zeros(2), th.zeros(2)) == [0, 0]
    assert add_and_read(shared, shared[:]) == [1, 1]


@pytest.mark.parametrize("setting", [{"fx_graph_cache": False}, {"nan_asserts": True}])
def test_the_settings_of_torchs_compiler_apply(compilations, setting, monkeypatch):
    monkeypatch.setattr(compiler, "compile_graph", lambda *_: (lambda _: [th.zeros(1)], None))
    with config.patch(setting):
        assert compiled(triple, th.ones(4)) == [0]


def test_a_users_own_operator_always_reaches_the_compiler(compilations):
    @th.library.custom_op("sb3_qext_tests::halve", mutates_args=())
    def halve(x: th.Tensor) -> th.Tensor:
        return x / 2

    halve.register_fake(th.empty_like)
    assert [compiled(lambda x: (halve(x),), th.ones(2)) for _ in range(2)] == [[0.5, 0.5]] * 2
    assert len(compilations) == 2


def test_a_build_leaves_torchs_own_folders_as_they_were():
    def folders():
        variables = [os.environ.get(name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]
        return variables, codecache.write, cpu_vec_isa.valid_vec_isa_list, config.cpp_wrapper

    before = folders()
    with config.patch(fx_graph_cache=False):  # so that it reaches the compiler
        assert compiled(triple, th.ones(4)) == [3] * 4
    assert folders() == before


def test_the_wrapper_is_marked_for_light_optimisation(tmp_path):
    # A torch that names it otherwise would still build, but take up to three times as long.
    traced = trace(triple, [th.ones(4)])
    stop_before_building = mock.patch.object(codecache, "_worker_compile_cpp", side_effect=KeyboardInterrupt)
    with stop_before_building, pytest.raises(KeyboardInterrupt):
        compiler.compile_graph(rewritten(traced.graph), [th.ones(4)], tmp_path)
    (source,) = tmp_path.glob("*/*.cpp")  # and there is no probe of the instruction set
    assert source.read_text().count('optimize("O1")') == 1


def test_the_temporary_folder_is_not_used_and_files_that_are_cut_short_are_built_again(tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "own"), "TMPDIR": str(shared)}
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(shared / "inductor")  # torch sets it for its child processes

    def run():
        return subprocess.check_output([sys.executable, "-c", TRIPLE], env=environment, text=True).strip()

    assert run() == "[0.0, 3.0, 6.0, 9.0]"
    assert not [file for file in shared.rglob("*") if file.is_file()]
    for file in tmp_path.glob("own/**/*.*"):
        if file.name != "checksums.txt":
            os.truncate(file, file.stat().st_size // 2)
    assert run() == "[0.0, 3.0, 6.0, 9.0]"


@pytest.mark.parametrize("setting", [{}, {"fx_graph_cache": False}], ids=["library", "Inductor's files"])
def test_a_changed_file_is_never_loaded(setting, tmp_path, monkeypatch):
    folders, key = [], cache._key
    monkeypatch.setattr(cache, "_key", lambda *arguments: folders.append(key(*arguments)) or folders[-1])
    with config.patch(setting):
        compiled(triple, th.ones(4))
        source = cache.private_folder() / folders[0]
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        folder = shutil.copytree(source, cache.private_folder() / source.name)
        changed = [file for file in folder.rglob("*") if file.suffix in (".py", ".so", ".pyd")]
        for file in changed:
            file.write_bytes(file.read_bytes()[:-1] + b"#")
        monkeypatch.setattr(compiler, "compile_graph", lambda *_: (lambda _: [th.zeros(1)], None))
        assert compiled(triple, th.ones(4)) == [0]
    assert changed
    assert not any(file.exists() for file in changed)


def open_to_all(home, monkeypatch):
    cache.private_folder().chmod(0o777)
    return "Delete it", (home / "sb3_qext").rmdir


def follow_the_advice(home, monkeypatch):
    return "Set XDG_CACHE_HOME", lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(home.with_name("other")))


def replaceable_by_all(home, monkeypatch):
    home.mkdir()
    home.chmod(0o777)
    return follow_the_advice(home, monkeypatch)


def impossible_to_make(home, monkeypatch):
    home.touch()
    return follow_the_advice(home, monkeypatch)


def of_another_user(home, monkeypatch):
    cache.private_folder()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + (os.environ["XDG_CACHE_HOME"] == str(home)))
    return follow_the_advice(home, monkeypatch)


@posix_only
@pytest.mark.parametrize("spoil", [open_to_all, replaceable_by_all, impossible_to_make, of_another_user])
def test_a_folder_that_is_not_private_means_eager_with_advice_that_works(spoil, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    advice, follow = spoil(tmp_path / "home", monkeypatch)
    runner = functions.make_runner(lambda draws, x: triple(x), "compiled")
    with pytest.warns(EagerFallbackWarning, match=advice):
        assert [runner(th.ones(1))[0].item() for _ in range(3)] == [3] * 3
    assert not list(tmp_path.glob("home/sb3_qext/*"))
    follow()
    assert cache.private_folder().stat().st_mode & 0o777 == 0o700
