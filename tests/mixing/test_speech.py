import json
import os
import pickle
import subprocess
import sys
from collections import Counter

import pytest
from torch.utils.data import DataLoader

from feedline import FeedlineError, Mixer, SpeechManifests, WeightedSampler, storage


def manifest(path, durations):
    rows = [
        {"audio_filepath": f"{number}.wav", "duration": duration, "text": f"row {number}"}
        for number, duration in enumerate(durations)
    ]
    storage.write_bytes(str(path), "".join(json.dumps(row) + "\n" for row in rows).encode())
    return path


@pytest.fixture
def speech(tmp_path):
    books = manifest(tmp_path / "books.json", [0.5, 8.0, 8.0, 8.0] * 300)
    calls = manifest(tmp_path / "calls.json", [30, 1, 20] * 50)
    return SpeechManifests(
        {
            "calls": {"manifest_path": calls, "audio_dir": "/audio/calls", "sample_weight": 3},
            "books": {"manifest_path": books},
        },
        min_duration=1,
        max_duration=20,
    )


def test_the_rows_within_the_limits_are_kept_with_full_paths(speech, tmp_path):
    assert len(speech) == 1000
    assert speech[0] == {
        "audio_filepath": str(tmp_path / "1.wav"),
        "duration": 8.0,
        "text": "row 1",
        "dataset_name": "books",
    }
    calls = [row["audio_filepath"] for row in speech if row["dataset_name"] == "calls"]
    assert calls == [f"/audio/calls/{number}.wav" for number in range(150) if number % 3]
    assert speech[-1] == speech[999] == pickle.loads(pickle.dumps(speech))[999]


def test_the_report_gives_rows_hours_and_shares(speech):
    books = {"rows": 900, "hours": 2, "share": 0.75, "dropped_rows": 300, "dropped_hours": 1 / 24}
    calls = {"rows": 100, "hours": 7 / 24, "share": 0.25, "dropped_rows": 50}
    assert speech.report() == {
        "books": pytest.approx(books),
        "calls": pytest.approx(calls | {"dropped_hours": 5 / 12}),
    }


def test_the_sampler_weighs_each_kept_row(speech):
    loader = DataLoader(speech, 100, sampler=speech.sampler(100, 80), num_workers=1)
    batches = list(loader)
    names = Counter(name for batch in batches for name in batch["dataset_name"])
    assert len(batches) == 80
    assert names["calls"] / names.total() == pytest.approx(0.25, abs=0.02)
    assert {d for batch in batches for d in batch["duration"].tolist()} == {1, 8, 20}


def test_a_manifest_may_have_its_own_limits_and_whole_paths(tmp_path):
    rows = [("/a.wav", 1), ("s3://audio/b.wav", "2.5"), ("c.wav", 9)]
    path = tmp_path / "m.json"
    path.write_text("\n \n".join(json.dumps({"audio_filepath": a, "duration": d}) for a, d in rows))
    speech = SpeechManifests({"m": {"manifest_path": path, "max_duration": 5}}, max_duration=2)
    assert [row["audio_filepath"] for row in speech] == ["/a.wav", "s3://audio/b.wav"]


def test_a_manifest_on_s3_opens_in_few_requests_and_has_its_audio_beside_it(s3, proxy):
    path = manifest(f"{s3.url}/set/m.json", [1, 2] * 500)
    speech = SpeechManifests({"m": {"manifest_path": path}}, min_duration=2)
    assert 0 < len(proxy.requests) < 30
    assert speech[1]["audio_filepath"] == f"{s3.url}/set/3.wav"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"audio_filepath": "a.wav", "length": 1}', 'no field "duration".*length'),
        ('{"audio_filepath": "a.wav", "duration": "long"}', "duration is 'long'"),
        ('{"audio_filepath": "a.wav", "duration": -1}', "duration is -1"),
        ('{"audio_filepath": null, "duration": 1}', "audio_filepath is None"),
        ('{"audio_filepath": ["a.wav", 7], "duration": 1}', "not a path or a list of paths"),
        ('{"path": "a.wav", "duration": 1}', 'no field "audio_filepath".*path'),
        ("[1]", "not a JSON object"),
        ("{", ""),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, message):
    path = manifest(tmp_path / "m.json", [1])
    path.write_text(f"{path.read_text()}\n{line}\n")
    with pytest.raises(FeedlineError, match=rf"m\.json, line 3.*{message}"):
        SpeechManifests({"m": {"manifest_path": path}})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"sample_weights": 2}, 'Did you mean "sample_weight"'),
        ({"sample_weight": -1}, "sample_weight is -1"),
        ({"sample_weight": float("nan")}, "sample_weight is nan"),
        ({"sample_weight": 0}, "Every sample_weight is 0"),
        ({"min_duration": 5}, '"m": none of the 2 rows'),
        ({"manifest_path": None}, "no manifest_path"),
        ({"manifest_path": []}, "names no file"),
        ({"manifest_path": "m_{0..999999999999}.json"}, "over 100,000 files"),
    ],
)
def test_bad_settings_are_refused(tmp_path, entry, message):
    with pytest.raises(FeedlineError, match=message):
        SpeechManifests({"m": {"manifest_path": manifest(tmp_path / "m.json", [1, 2]), **entry}})


def write_rows(path, *rows):
    storage.write_bytes(str(path), "".join(json.dumps(row) + "\n" for row in rows).encode())
    return path


def audio_in(manifest_path, **entry):
    speech = SpeechManifests({"m": {"manifest_path": manifest_path, **entry}})
    return [row["audio_filepath"] for row in speech]


def test_rows_marked_skipme_are_dropped_whatever_else_they_hold(tmp_path):
    marks = [True, 1, "noisy", False, 0, "", None]
    rows = [{"audio_filepath": f"/{n}", "duration": 360, "_skipme": m} for n, m in enumerate(marks)]
    rows += [{"_skipme": 1}, {"audio_filepath": "/8", "duration": 360, "custom": {"_skipme": 1}}]
    speech = SpeechManifests({"m": {"manifest_path": write_rows(tmp_path / "m.json", *rows)}})
    assert [row["audio_filepath"] for row in speech] == ["/3", "/4", "/5", "/6"]
    report = {"rows": 4, "hours": 0.4, "share": 1, "dropped_rows": 5, "dropped_hours": 0.4}
    assert speech.report() == {"m": report}


def test_a_state_that_counted_the_skipped_rows_resumes_at_its_step_with_a_warning(tmp_path):
    rows = [{"audio_filepath": "a", "duration": n, "_skipme": n % 3 == 0} for n in range(12)]
    path = write_rows(tmp_path / "m.json", *rows)
    speech = SpeechManifests({"m": {"manifest_path": path}}, max_duration=8)
    state = {"version": 1, "seed": 0, "rows": 9, "epoch": 0, "step": 2, "draws": 8}
    sampler = pickle.loads(pickle.dumps(speech.sampler(4, 5)))
    with pytest.warns(UserWarning, match="3 rows marked _skipme"):
        sampler.load_state_dict(state)
    assert list(sampler) == list(WeightedSampler([1], 4, 5, sizes=[6]))[8:]
    assert sampler.state_dict()["rows"] == 6
    with pytest.raises(FeedlineError, match="number of rows is 6"):
        sampler.load_state_dict(state | {"rows": 10})


@pytest.mark.parametrize(("max_epochs", "steps_left"), [(3, 4), (1, 0)])
def test_so_does_the_state_of_a_mixer(tmp_path, max_epochs, steps_left):
    rows = [{"audio_filepath": "a", "duration": n, "_skipme": n % 3 == 0} for n in range(9)]
    speech = SpeechManifests({"m": {"manifest_path": write_rows(tmp_path / "m.json", *rows)}})
    before = Mixer({"speech": rows}, 2, max_epochs=3)
    for _ in range(5):
        next(before)
    mixer = Mixer({"speech": speech}, 2, max_epochs=max_epochs)
    with pytest.warns(UserWarning, match='3 rows of "speech"'):
        mixer.load_state_dict(before.state_dict())
    assert mixer.step == 5
    assert list(mixer) == list(Mixer({"speech": speech}, 2, max_epochs=3))[5 : 5 + steps_left]
    with pytest.raises(FeedlineError, match="had 10 samples"):
        mixer.load_state_dict(Mixer({"speech": range(10)}, 2).state_dict())


def test_the_other_spellings_of_a_row_give_full_paths(tmp_path):
    path = write_rows(
        tmp_path / "m.json",
        {"audio_filename": "a.wav", "duration": 1},
        {"audio_filepath": ["left.wav", "/right.wav"], "duration": 1},
        {"audio_filepath": "/b.wav", "audio_filename": "b", "duration": None},
        {"video_filename": "c.mp4", "duration": 1},
    )
    speech = SpeechManifests({"m": {"manifest_path": path}})
    assert [row.get("audio_filepath") for row in speech] == [
        f"{tmp_path}/a.wav",
        [f"{tmp_path}/left.wav", "/right.wav"],
        "/b.wav",
        None,
    ]
    assert speech[3]["video_filepath"] == f"{tmp_path}/c.mp4"
    with pytest.warns(UserWarning, match="1 rows have a null duration"):
        assert audio_in(path, min_duration=2) == ["/b.wav"]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("tarred_audio_manifest.json", {}),
        ("sharded_manifests/manifest_12.json", {}),
        ("renamed.json", {"shard_id": 0}),
    ],
)
def test_members_of_a_tar_keep_their_names_unless_it_was_unpacked(tmp_path, name, more):
    rows = [{"audio_filepath": audio, "duration": 1} | more for audio in ("_a.wav", "wavs/b.wav")]
    path = write_rows(tmp_path / name, *rows)
    assert audio_in(path) == ["_a.wav", f"{path.parent}/wavs/b.wav"]
    assert audio_in(path, audio_dir="/unpacked") == ["/unpacked/_a.wav", "/unpacked/wavs/b.wav"]


def test_a_row_with_a_shard_id_whose_file_is_beside_the_manifest_gets_that_path(tmp_path):
    (tmp_path / "a.wav").touch()
    path = write_rows(
        tmp_path / "m.json", {"audio_filepath": "a.wav", "duration": 1, "shard_id": 0}
    )
    assert audio_in(path) == [f"{tmp_path}/a.wav"]


@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_source_in_many_files_is_named_in_nemos_ways_or_ours(tmp_path, request, store):
    root = request.getfixturevalue("s3").url if store == "s3" else tmp_path
    for name in ("m_08", "m_09", "m_10", "sub/m_11", "sub/a,b{1..2}"):
        write_rows(f"{root}/{name}.json", {"audio_filepath": f"/{name}", "duration": 1})
    files = [f"{root}/m_{number}.json" for number in ("08", "09", "10")]
    groups = ["{08..10}", "_OP_08..10_CL_", "(08..10)", "[08..10]", "<08..10>", "{08,09,10}", "*"]
    for paths in [
        *(f"{root}/m_{group}.json" for group in groups),
        files,
        [[file] for file in files],
        ", ".join(files),
        f"{root}/m_0{{8..9}}.json,{root}/m_1?.json",
        root,
    ]:
        assert audio_in(paths) == ["/m_08", "/m_09", "/m_10"], paths
    assert audio_in(f"{root}/sub/a,b{{1..2}}.json") == ["/sub/a,b{1..2}"]
    with pytest.raises(FeedlineError, match=r"m_11\.json"):
        audio_in(f"{root}/m_{{08..11}}.json")
    with pytest.warns(UserWarning, match=r"m_09\.json 2 times"):
        assert len(audio_in([*files, files[1]])) == 4


def test_a_source_may_have_more_files_than_the_process_may_hold_open(tmp_path):
    for shard in range(100):
        manifest(tmp_path / f"m_{shard}.json", [1, 2])
    code = (
        "import feedline, resource; resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40));"
        "print(len(list(feedline.SpeechManifests({'m': {'manifest_path': 'm_{0..99}.json'}}))))"
    )
    for _ in range(2):  # the second finds the line indexes that the first has left
        assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"200\n"


def test_a_line_of_20_gb_is_refused(tmp_path):
    (path := tmp_path / "m.json").write_text('{"text": "' + "a" * 99)
    os.truncate(path, 20 << 30)
    with pytest.raises(FeedlineError, match=r"line 1: .*longer than"):
        audio_in(path)
