"""Kills, full disks, damaged files and several ranks."""

import errno
import os
import re
import shutil
import signal
import socket
import tarfile
import threading
from contextlib import redirect_stderr, redirect_stdout
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from mev_wan import InputError
from mev_wan.cli import main
from mev_wan.data import Footage
from mev_wan.runtime import Ranks
from mev_wan.training.cache import encoders, encoding
from mev_wan.training.cache.manifest import MANIFEST, TENSOR, read_manifest, tensor_path
from tests.fixtures import locked_by_another_process
from tests.training.processes import exit_status, started


def run_until_the_eighth_write(words):
    writes = count()
    os.fsync = lambda _: next(writes) == 7 and os.kill(os.getpid(), signal.SIGKILL)
    main(words)


def run_as_rank(rank, ports, words, log):
    """First under SLURM, where rank 1 cannot write, and then under torchrun."""
    write = encoding.write_tensor

    def announce(cache, key, tensor):
        print("made", key)
        write(cache, key, tensor)

    with log.open("w") as file, redirect_stdout(file), redirect_stderr(file):
        os.environ.update(
            SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NODELIST="localhost", MASTER_PORT=ports[0]
        )
        encoding.write_tensor = Mock(side_effect=OSError("rank 1 cannot write")) if rank == "1" else announce
        assert main(words) == 1
        os.environ.update(RANK=rank, WORLD_SIZE="2", SLURM_STEP_NUM_TASKS="1", MASTER_PORT=ports[1])
        encoding.write_tensor = announce
        return main(words)


def files(cache):
    return {path.stem: path.stat().st_mtime_ns for path in cache.glob("tensors/*/*.safetensors")}


def assert_same(out, cache):
    assert read_manifest(out) == read_manifest(cache)
    assert files(out).keys() == files(cache).keys()
    for key in files(cache):
        torch.testing.assert_close(*(load_file(tensor_path(folder, key))[TENSOR] for folder in (out, cache)))
    assert not list(out.rglob(".partial-*"))


@pytest.fixture
def words(toy_release, stock_folder, tmp_path):
    size = "--height=32", "--width=32", "--num-frames=9", "--paper"
    return ["prepare", str(toy_release), f"--model={stock_folder}", f"--out={tmp_path}", "--device=cpu", *size]


@pytest.fixture
def run(toy_release, stock_folder, make_cache, tmp_path):
    return lambda **options: make_cache(toy_release, stock_folder, tmp_path, **options)


def test_a_killed_run_is_finished_without_redoing_anything(words, run, cache, tmp_path, monkeypatch):
    with started(run_until_the_eighth_write, words) as process:
        assert exit_status(process) == -signal.SIGKILL
    finished = files(tmp_path)
    assert 0 < len(finished) < len(files(cache))
    assert list(tmp_path.rglob(".partial-*/*"))
    assert not (tmp_path / MANIFEST).exists()

    monkeypatch.setattr(Footage, "fingerprint", Mock(side_effect=AssertionError("hashed again")))
    monkeypatch.setattr(encoders, "encode_frames", encode := Mock(wraps=encoders.encode_frames))
    samples = run().samples
    clips = [frames for call in encode.call_args_list for frames in call.args[1] if len(frames) > 1]
    assert len(clips) == sum(sample.latents not in finished for sample in samples) < len(samples)
    assert finished.items() <= files(tmp_path).items()
    assert_same(tmp_path, cache)

    monkeypatch.setattr(encoders.Encoders, "_unload", Mock(side_effect=AssertionError("loaded for nothing")))
    assert run().samples == samples


def test_two_ranks_share_the_work_and_each_others_errors(words, cache, tmp_path, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [str(server.getsockname()[1]) for server in (a, b)]
    logs = {rank: tmp_path_factory.mktemp("rank") / "log" for rank in "01"}
    first, second = (started(run_as_rank, rank, ports, words, log) for rank, log in logs.items())
    with first as rank_0, second as rank_1:
        statuses = [exit_status(rank_0), exit_status(rank_1)]
    outputs = [log.read_text() for log in logs.values()]
    assert statuses == [0, 0], outputs
    assert all("mev-wan: rank 1 cannot write" in text for text in outputs)
    made = [re.findall(r"made ([0-9a-f]{32})", text) for text in outputs]
    assert sorted(made[0] + made[1]) == sorted(files(cache))
    assert all({sample.latents for sample in read_manifest(cache).samples}.intersection(keys) for keys in made)
    assert ["groups from" in text for text in outputs] == [True, False]
    assert_same(tmp_path, cache)


def test_each_rank_takes_its_own_gpu_and_a_batch_script_is_one_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(os, "environ", {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"})
    assert Ranks.from_environment().count == 1
    os.environ.update(SLURM_PROCID="6", SLURM_STEP_NUM_TASKS="8", SLURM_LOCALID="2")
    assert [Ranks.from_environment().device(name) for name in (None, "cuda", "cpu")] == ["cuda:2", "cuda:2", "cpu"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert Ranks.from_environment().device(None) == "cuda:0"


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_truncated_tensor_is_made_again(run, cache, tmp_path, length):
    shutil.copytree(cache, tmp_path, dirs_exist_ok=True)
    sample = read_manifest(cache).samples[0]
    for path in (tensor_path(tmp_path, key) for key in (sample.latents, sample.captions[0])):
        path.write_bytes(path.read_bytes()[:length])
    run()
    assert_same(tmp_path, cache)


def test_a_full_disk_at_any_write_damages_nothing(run, cache, tmp_path, monkeypatch):
    shutil.copytree(cache, tmp_path, dirs_exist_ok=True)
    before = files(tmp_path)

    def fill_up(descriptor):
        if next(writes) == room:
            os.ftruncate(descriptor, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fill_up)
    failed = set()
    for room in count():  # noqa: B007
        writes = count()
        try:
            manifest = run(height=16, min_events=4)
            break
        except InputError as error:
            assert "No space left" in str(error)
            failed.add(str(error).partition(":")[0].rpartition(".")[2])
        assert read_manifest(tmp_path) == read_manifest(cache)
        assert before.items() <= files(tmp_path).items()
        assert all(load_file(tensor_path(tmp_path, key)) for key in files(tmp_path))
        assert not list(tmp_path.rglob(".partial-*"))
    assert failed == {"json", "safetensors"}
    assert manifest.samples[0].keys <= files(tmp_path).keys()


def test_the_room_needed_is_said_and_a_small_disk_is_refused_first(run, cache, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "mev_wan")
    used = sum(-(-path.stat().st_size // 4096) * 4096 for path in cache.rglob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=used))
    with pytest.raises(InputError, match=r"texts to encode need .* kB, and only .* is free"):
        run()
    assert not files(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(1.5 * used)))
    clips = len(run().samples)
    assert f"{clips} clips and {len(files(cache)) - 2 * clips} texts to encode need" in caplog.text


def test_a_corrupt_video_costs_its_take_alone(toy_release, stock_folder, make_cache, cache, tmp_path):
    release, whole = shutil.copytree(toy_release, tmp_path / "release"), read_manifest(cache)
    lost = next(sample.take for sample in whole.samples if len(sample.captions) == 4)
    with tarfile.open(shard := release / "videos" / "mev-000000.tar") as index:
        member = index.getmember(f"{lost}_event4.mp4")
    data = bytearray(shard.read_bytes())
    start, end = data.index(b"mdat", member.offset_data) + 4, member.offset_data + member.size
    data[start:end] = b"\xff" * (end - start)
    shard.write_bytes(data)
    for _ in range(2):  # the first run finishes the take's earlier groups before it meets the damage
        manifest = make_cache(release, stock_folder, tmp_path / "cache")
        assert manifest.samples == [sample for sample in whole.samples if sample.take != lost]
        assert str(manifest.skipped[-1]).startswith(f"take {lost}: {shard}::{member.name}: ")


def test_a_second_run_is_kept_out(run, tmp_path):
    with locked_by_another_process(tmp_path), pytest.raises(InputError, match="another prepare"):
        run()


def test_decoding_runs_during_encoding_but_only_so_far_ahead(run, cache, tmp_path, monkeypatch):
    decoded, leads, progress = [], [], threading.Condition()
    read, encode = encoding.read_clips, encoders.encode_frames

    def read_clips(*arguments):
        for clip in read(*arguments):
            with progress:
                decoded.append(clip)
                progress.notify()
            yield clip

    def encode_frames(vae, frames):
        if frames.shape[1] == 1:  # one of the clip's pictures
            return encode(vae, frames)
        with progress:
            if not leads:
                assert progress.wait_for(lambda: len(decoded) > encoding.BATCHES_AHEAD, timeout=60)
            leads.append(len(decoded) - len(leads) - 1)
        return encode(vae, frames)

    monkeypatch.setattr(encoding, "ENCODE_PIXELS", 1)
    monkeypatch.setattr(encoding, "read_clips", read_clips)
    monkeypatch.setattr(encoders, "encode_frames", encode_frames)
    assert len(run().samples) == len(leads) > 5
    assert max(leads) == encoding.BATCHES_AHEAD
    assert_same(tmp_path, cache)


def test_the_bar_counts_clips_once_they_are_encoded_or_found_unreadable(run, cache, monkeypatch):
    whole, bars, shown = read_manifest(cache).samples, [], []
    broken = next(sample.take for sample in whole if len(sample.captions) == 4)
    unread = sum(sample.take == broken for sample in whole) - 1
    track, read, encode, is_broken = encoding.track, encoding.read_clips, encoders.encode_frames, []

    def read_clips(footage, take, *arguments):
        for clip in read(footage, take, *arguments):
            is_broken.append(take.id == broken)
            yield clip
            if take.id == broken:
                raise InputError("damaged after its first clip")

    def encode_frames(vae, frames):
        if frames.shape[1] > 1:  # not one of the clip's pictures
            shown.append(bars[0].n)
        return encode(vae, frames)

    monkeypatch.setattr(encoding, "ENCODE_PIXELS", 1)
    monkeypatch.setattr(encoding, "track", lambda *given, **more: bars.append(track(*given, **more)) or bars[-1])
    monkeypatch.setattr(encoding, "read_clips", read_clips)
    monkeypatch.setattr(encoders, "encode_frames", encode_frames)
    run()
    after = is_broken.index(True) + 1
    assert shown == [*range(after), *range(after + unread, len(whole))]
    assert bars[0].n == bars[0].total == len(whole)
