import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import graphc
from graphc.card import H100
from graphc.runtime import cache
from graphc.runtime.autotune_cache import AutotuneCache
from tests.helpers import evaluate, normal, run_python


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_cache_builds_once_for_each_key(folder):
    results = [cache.remember([key], lambda n=n: bytes([n])) for n, key in enumerate("abab")]
    assert results == [b"\0", b"\1", b"\0", b"\1"]
    assert len(list(folder.iterdir())) == 2


def test_a_cache_that_cannot_be_made_only_costs_a_build(folder):
    folder.write_text("a file is in the way")
    assert [cache.remember(["key"], lambda x=x: x) for x in (b"a", b"b")] == [b"a", b"b"]


DAMAGE = {
    "cut short": lambda entry, other: entry.write_bytes(entry.read_bytes()[:-1]),
    "emptied": lambda entry, other: entry.write_bytes(b""),
    "changed": lambda entry, other: entry.write_bytes(entry.read_bytes().replace(b"old", b"odd")),
    "swapped": lambda entry, other: other.replace(entry),
    "a folder": lambda entry, other: entry.unlink() or entry.mkdir(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_only_costs_a_build(folder, damage):
    cache.remember(["key"], lambda: b"old")
    (entry,) = folder.iterdir()
    cache.remember(["other key"], lambda: b"other")
    (other,) = {*folder.iterdir()} - {entry}
    DAMAGE[damage](entry, other)
    assert cache.remember(["key"], lambda: b"new") == b"new"


def test_a_read_only_cache_serves_what_it_has(tmp_path):
    script = """
        import os, sys
        from graphc.runtime import cache
        os.chdir(sys.argv[1])
        os.environ["GRAPHC_CACHE_DIR"] = "."
        cache.remember(["kept"], lambda: b"1")
        os.chmod(".", 0o555)
        if os.getuid() == 0:  # whom no mode would stop
            os.setuid(65534)
        print(*(cache.remember([key], lambda: b"2") for key in ("kept", "new")), len(os.listdir()))
    """
    assert run_python(tmp_path, script=script).stdout == "b'1' b'2' 1\n"


@pytest.mark.slow
def test_processes_that_write_and_evict_at_once_each_get_their_own(folder, monkeypatch):
    script = """
        from graphc.runtime import cache
        for key in list(range(12)) * 8:
            content = bytes([key]) * 200_000
            assert cache.remember([str(key)], lambda: content) == content
    """
    monkeypatch.setenv("GRAPHC_CACHE_MIB", "1")
    with ThreadPoolExecutor(3) as pool:
        ends = pool.map(lambda _: run_python(script=script), range(3))
    assert [(end.returncode, end.stderr) for end in ends] == [(0, "")] * 3
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 20


def test_the_limit_evicts_what_was_used_longest_ago_and_nothing_foreign(folder, monkeypatch):
    def is_built(key):
        built = []
        cache.remember([key], lambda: built.append(key) or bytes(300_000))
        for path in folder.iterdir():  # a file's time is too coarse to tell these calls apart
            os.utime(path, (path.stat().st_mtime - 1000,) * 2)
        return bool(built)

    monkeypatch.setenv("GRAPHC_CACHE_MIB", "1")
    AutotuneCache(H100).remember("product", "tile")
    (foreign := folder / "notes.txt").write_bytes(bytes(2 << 20))
    (abandoned := folder / ".0123abcd.ef.partial").touch()
    assert [key for key in "abcadacb" if is_built(key)] == list("abcdb")
    assert (foreign.exists(), abandoned.exists()) == (True, False)
    assert AutotuneCache(H100).snapshot() == {"product": "tile"}


def test_an_entry_too_large_for_the_cache_evicts_nothing(folder, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_MIB", "1")
    cache.remember(["small"], lambda: b"old")
    assert cache.remember(["large"], lambda: bytes(2 << 20)) == bytes(2 << 20)
    assert cache.remember(["small"], lambda: b"new") == b"old"
    assert len(list(folder.iterdir())) == 1


def test_small_entries_cannot_make_the_folder_long(folder, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_MIB", "1")
    cache.write({cache.name_of([str(number)]): b"." for number in range(40)})
    assert len(list(folder.iterdir())) == 16


def test_a_limit_must_be_a_number(monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_MIB", "2G")
    with pytest.raises(graphc.Error, match=r"GRAPHC_CACHE_MIB must be .* not '2G'"):
        cache.remember(["key"], bytes)


def test_a_program_runs_from_a_cache_whose_entries_are_all_damaged(cuda_device, folder):
    x = normal(5)
    evaluate(graphc.negative, x, on=cuda_device)
    entries = list(folder.iterdir())
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    assert evaluate(graphc.negative, x, on=cuda_device).tolist() == (-x).tolist()
