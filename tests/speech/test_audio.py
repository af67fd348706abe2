"""Reading sound, and cutting it into windows."""

import itertools
import socket

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxbart import JaxbartError
from jaxbart.files.audio import Audio
from jaxbart.tasks.speech.windows import windows
from tests.speech.sounds import RATE, warble, write_sound


def read(sound):
    return np.concatenate(list(Audio.of(sound, "it").blocks()))


@pytest.mark.parametrize(
    ("name", "signs", "settings"),
    [
        ("a.wav", [1], {"rate": 8000}),
        ("cancelling.wav", [1, -1], {"rate": 44_100}),
        ("named as another.mp3.flac", [1, 1], {"rate": 48_000, "codec": "flac"}),
        ("film.mkv", [1], {"rate": 22_050, "has_picture": True}),
    ],
)
def test_any_rate_and_channels_give_the_same_samples(name, signs, settings, tmp_path):
    channels = [sign * warble(2.5, settings["rate"]) for sign in signs]
    assert_allclose(
        read(write_sound(tmp_path / name, *channels, **settings)), warble(2.5), atol=0.01
    )


def test_samples_may_be_integers_or_have_a_rate():
    assert_allclose(read(np.int16(warble(1.5) * 2**15)), warble(1.5), atol=1e-4)
    assert_allclose(read((warble(1.5, 44_100), 44_100)), warble(1.5), atol=0.01)


@pytest.mark.parametrize(
    ("sound", "message"),
    [
        (np.zeros((2, 100)), r"one channel's samples.*\[2, 100\]"),
        (np.zeros(0), "one channel's samples"),
        (np.full(9, np.nan), "or NaN"),
        (np.full(9, 2000.0), "far from -1 to 1"),
        ((np.zeros(9), 0), "The rate"),
        (0.5, "a path"),
        ("absent.wav", "Cannot read absent.wav"),
        ("http://127.0.0.1:1/a.wav", "Cannot read"),
    ],
)
def test_what_is_no_sound_is_refused(sound, message):
    with pytest.raises(JaxbartError, match=message):
        read(sound)


def test_a_file_with_no_sound_or_a_damaged_one_is_refused(tmp_path):
    whole = write_sound(tmp_path / "whole.flac", warble(9), codec="flac").read_bytes()
    header = write_sound(tmp_path / "whole.wav", warble(1)).read_bytes().partition(b"data")[0]
    mute = write_sound(tmp_path / "mute.mkv", has_picture=True).read_bytes()
    for content, message in [
        (b"", "is empty"),
        (bytes(range(256)) * 40, "is damaged"),
        (whole[: len(whole) // 2], "is damaged"),
        (header + b"data\0\0\0\0", "has no sound"),
        (mute, "has no sound"),
    ]:
        (tmp_path / "a.wav").write_bytes(content)
        with pytest.raises(JaxbartError, match=message):
            read(tmp_path / "a.wav")


@pytest.mark.parametrize("ending", ["", "\n#\0"])  # With that, it does not look like text.
def test_a_playlist_opens_nothing(ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sound(tmp_path / "other.wav", warble(1))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST"
        lists = [("a.m3u8", playlist.format(x)) for x in (address, "other.wav")]
        for name, text in [*lists, ("a.wav", "ffconcat version 1.0\nfile other.wav")]:
            (tmp_path / name).write_text(text + ending)
            with pytest.raises(JaxbartError, match="no audio or video" if ending else "playlist"):
                read(name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


STRETCHES = st.tuples(st.sampled_from(["speech", "silence", "hiss"]), st.floats(0.7, 9))


@given(st.lists(STRETCHES, min_size=1, max_size=5))
def test_windows_are_in_order_and_hold_all_that_is_loud(stretches):
    hiss = np.float32(np.random.default_rng(0).normal(0, 0.002, 9 * RATE))
    sounds = {"speech": warble(9), "silence": 0 * hiss, "hiss": hiss}
    samples = np.concatenate([sounds[kind][: int(seconds * RATE)] for kind, seconds in stretches])
    found = list(windows(Audio.of(samples, "it").blocks(), 4 * RATE, keeps_a_clip=False))
    left = samples.copy()
    for window in found:
        start, own = window.start, window.samples
        assert_array_equal(own, samples[start : start + len(own)])
        assert 0 < len(own) <= 4 * RATE
        left[start : start + len(own)] = 0
    assert abs(left).max() < 0.02
    assert all(a.start + len(a.samples) <= b.start for a, b in itertools.pairwise(found))


def test_a_cut_falls_in_a_pause_and_steady_sound_is_left_out():
    hiss = np.float32(np.random.default_rng(0).normal(0, 0.01, 9 * RATE))
    samples = np.concatenate([hiss, warble(2.9), hiss[: RATE // 3], warble(2)])
    first, second = windows([*np.array_split(samples, 20)], 4 * RATE, keeps_a_clip=False)
    assert 8.4 < first.start / RATE < 9
    assert 11.9 < second.start / RATE < 12.24
    assert not list(windows([hiss], 30 * RATE, keeps_a_clip=True))
