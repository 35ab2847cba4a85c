"""Listings and globs give each file once, pass over none in silence, and agree in both stores."""

import glob
import os
import random

import pytest

from feedline import FeedlineError, storage
from feedline.errors import MissingFileError

PATTERNS = "* ** a* */* **/a ?/** **/b/** [ab]/*/a .h/* **/.h */.* a/**/b* b/a".split()  # noqa: SIM905


def write(root, *names):
    for name in names:
        storage.write_bytes(f"{root}/{name}", b"x")


def listed(folder, **options):
    return [blob.path.removeprefix(f"{folder}/") for blob in storage.list_blobs(folder, **options)]


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3").url


@pytest.mark.parametrize("seed", range(2))
def test_globs_match_what_pythons_own_glob_matches(root, tmp_path_factory, seed):
    draws, names = random.Random(seed), set()
    for _ in range(40):
        name = "/".join(draws.choices(["a", "b", "b2", ".h"], k=draws.choice([1, 2, 3, 3, 4])))
        if not any(f"{name}/".startswith(f"{n}/") or n.startswith(f"{name}/") for n in names):
            names.add(name)
    plain = tmp_path_factory.mktemp("plain")
    write(plain, *names)
    write(root, *names)
    for pattern in PATTERNS:
        expected = sorted(set(glob.glob(pattern, root_dir=plain, recursive=True)) & names)
        assert storage.glob(pattern, root) == [f"{root}/{name}" for name in expected], pattern
    assert listed(root) == sorted(names)


def test_the_base_of_a_pattern_is_taken_literally(root):
    write(root, "exp[1]/a.txt", "exp[1]/b[2].txt", "exp[1]/b2.txt", "exp1/other.txt", "up.txt")
    base = f"{root}/exp[1]"
    assert storage.expand("./a*", base) == [f"{base}/a.txt"]
    assert storage.expand("b[2].txt", base) == [f"{base}/b[2].txt"]
    assert storage.expand("../u*", base) == [f"{root}/up.txt"]
    assert storage.expand(f"{root}/exp[1]/o*", base) == [f"{root}/exp1/other.txt"]
    assert storage.expand("absent.txt", base) == [f"{base}/absent.txt"]
    with pytest.raises(MissingFileError, match=r"exp\[1\]/o\* matches no file"):
        storage.expand("o*", base)


def test_a_filter_is_asked_about_folders_and_files(root):
    write(root, "a", "skip/a", "in/skip", "in/a")
    assert listed(root, keep=lambda name: name not in ("skip/", "in/a")) == ["a", "in/skip"]


def test_a_loop_of_links_gives_each_file_once(tmp_path):
    write(tmp_path, "data/a", "data/sub/b", "outside/c")
    for link, target in [("sub/up", ".."), ("sub/here", "."), ("more", "../outside")]:
        (tmp_path / "data" / link).symlink_to(target)
    assert listed(f"{tmp_path}/data") == ["a", "more/c", "sub/b"]
    assert len(storage.glob(f"{tmp_path}/data/**/*")) == 3


def test_a_dangling_link_is_an_error_unless_it_is_hidden(tmp_path):
    write(tmp_path, "a.jsonl")
    (tmp_path / ".#a.jsonl").symlink_to("me@machine.1234")  # as Emacs marks a file that is edited
    assert listed(str(tmp_path)) == ["a.jsonl"]
    (tmp_path / "b.jsonl").symlink_to("gone")
    for search in (lambda: listed(str(tmp_path)), lambda: storage.glob(f"{tmp_path}/*")):
        with pytest.raises(FeedlineError, match=r"b\.jsonl is a link to gone, which does not"):
            search()


def test_a_folder_that_cannot_be_read_is_not_passed_over(tmp_path, monkeypatch):
    def scandir(path):  # root may read any folder, whatever its mode
        if path.endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return real_scandir(path)

    write(tmp_path, "open/a", "closed/a")
    real_scandir = os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        for pattern in ("*/*", "**/a"):
            with pytest.raises(FeedlineError, match="closed: Permission denied"):
                storage.glob(pattern, str(tmp_path))
        with pytest.raises(FeedlineError, match="closed: Permission denied"):
            listed(str(tmp_path))
        assert listed(str(tmp_path), keep=lambda name: name != "closed/") == ["open/a"]


def test_a_glob_on_s3_tells_which_folders_are_beside_its_matches(s3):
    write(s3.url, "a.idx", "a.meta/manifest.json", "b.idx", "other/c.idx")
    listing = storage.glob_listing(f"{s3.url}/*.idx")
    assert [listing.may_have_folder(f"{s3.url}/{n}.meta") for n in "ab"] == [True, False]
    assert storage.glob_listing(f"{s3.url}/a.id[x]").may_have_folder(f"{s3.url}/a.meta")
