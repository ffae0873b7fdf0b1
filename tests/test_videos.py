"""`predict` on videos as cameras and phones leave them."""

import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cards
import numpy as np
import pytest
from cards import box_of, files, moving, photo, predict, rows, stamps, video
from PIL import Image

import camotta
from camotta.cli import main
from camotta.imaging import videos
from camotta.prediction import drawing


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def played(path):
    with videos.opened(path) as opened:
        return {round(frame.seconds, 3): frame.picture() for frame in opened.frames()}


def yellow_box(picture):
    red, green, blue = np.asarray(picture, int).transpose(2, 0, 1)
    return Image.fromarray((red + green > 330) & (blue < green - 30)).getbbox()


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("AVI", "mjpeg"), ("MP4", "libx264"), ("MTS", "libx264"), ("mkv", "mpeg4")],
)
def test_each_frame_gets_a_mask_a_row_and_an_outline(tmp_path, out, suffix, codec):
    clip = video(tmp_path / f"card/DCIM/IMG_0001.{suffix}", codec=codec)
    still = photo(clip.with_suffix(".JPG"))
    masks, failures = predict(tmp_path / "card", out, overlays=True)
    assert masks == {still: out / "DCIM/IMG_0001.png", clip: out / "DCIM" / clip.name}
    assert sorted(files(masks[clip])) == [f"00000{n}.png" for n in range(6)] and not failures
    frames = [row for row in rows(out) if row["image"] == f"DCIM/{clip.name}"]
    assert [(x["frame"], x["seconds"]) for x in frames] == [(f"{n}", f"0.{n}00") for n in range(6)]
    (overlay,) = (out / "overlays/DCIM").glob("*.mp4")
    for number, (row, drawn) in enumerate(zip(frames, played(overlay).values(), strict=True)):
        assert box_of(row) == pytest.approx(moving(number), abs=2)
        assert yellow_box(drawn) == pytest.approx(moving(number), abs=3)
        assert drawn.getpixel((56, 40)) == pytest.approx((90, 110, 90), abs=5)


def test_every_nth_frame_keeps_its_time_and_the_rest_can_follow(tmp_path, out, monkeypatch):
    times = [0, 0.1, 0.2, 0.9, 1, 1.1, 12]
    clip = video(tmp_path / "clip.mp4", 7, times=times)
    predict(clip, out, overlays=True, every=3)
    done = stamps(out)
    assert [row["frame"] for row in rows(out)] == ["0", "3", "6"]
    assert list(played(out / "overlays/clip.every-3.mp4")) == times[::3]
    predict(clip, out, overlays=True)
    assert stamps(out).items() > done.items()
    assert list(played(out / "overlays/clip.mp4")) == times
    assert (out / "results.html").read_text().count("<figure") == 2
    monkeypatch.delattr(videos, "opened")
    assert predict(clip, out, overlays=True).masks == {clip: out / "clip.mp4"}
    video(clip, 8)
    with pytest.raises(ValueError, match="another video"):
        predict(clip, out)


def test_the_page_shows_a_videos_most_trusted_frame(tmp_path, out, monkeypatch):
    qualities = iter([0.2, 0.1, 0.7, 0.5, 0.7])
    monkeypatch.setattr(camotta.Result, "quality", property(lambda _: np.array(next(qualities))))
    predict(video(tmp_path / "a.mp4", 5), out)
    assert re.findall(r"frame \d at [\d.]+ s", (out / "results.html").read_text()) == [
        "frame 2 at 0.2 s"
    ]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_phones_video_is_turned_as_ffmpeg_describes(tmp_path, degrees, mirrored):
    stored = played(video(tmp_path / "plain.mov", 1))[0]
    expected = stored.rotate(degrees, expand=True)
    if mirrored:
        expected = expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert played(video(tmp_path / "turned.mov", 1, turn=(degrees, mirrored)))[0] == expected


def test_an_overlay_has_its_videos_shape(tmp_path, out):
    video(tmp_path / "in/turned.mov", 1, turn=(90,), aspect=Fraction(4, 3))
    video(tmp_path / "in/odd.avi", 1, "mjpeg", size=(63, 47))
    predict(tmp_path / "in", out, overlays=True)
    for name, size, shown in (("turned.mov", (48, 64), 9 / 16), ("odd.avi", (63, 47), 4 / 3)):
        assert Image.open(out / name / "000000.png").size == size
        with av.open(str(out / f"overlays/{name}.mp4")) as container:
            assert float(container.streams.video[0].display_aspect_ratio) == pytest.approx(shown)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "mjpeg"), ("a.mp4", "mpeg4"), ("a.mkv", "mjpeg")]
)
def test_a_video_that_is_cut_short_gives_what_it_has_and_is_reported(tmp_path, out, name, codec):
    whole = video(clip := tmp_path / name, 60, codec).read_bytes()
    clip.write_bytes(whole[: 2 * len(whole) // 3])
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"{name} is done only in part.*cut short"):
            assert list(predict(clip, out, overlays=True, every=10).failures) == [name]
    *frames, failure = rows(out)
    assert 2 <= len(frames) < 6 and failure["status"] == "unreadable"
    assert [len(played(path)) for path in (out / "overlays").iterdir()] == [len(frames)]


def test_what_is_no_video_is_reported_and_the_rest_go_on(tmp_path, out):
    good = video(tmp_path / "in/good.mp4", 1)
    (tmp_path / "in/empty.avi").touch()
    (tmp_path / "in/text.mov").write_text("no video")
    with av.open(str(tmp_path / "in/sound.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        silence.sample_rate = 8000
        container.mux(stream.encode(silence))
    with pytest.warns(UserWarning, match="is left out. Cannot read the video"):
        masks, failures = predict(tmp_path / "in", out, overlays=True)
    assert (list(masks), list(failures)) == ([good], ["empty.avi", "sound.mkv", "text.mov"])
    assert list(files(out / "overlays")) == ["good.mp4"]


def test_tags_may_be_in_any_encoding(tmp_path):
    stored = video(clip := tmp_path / "a.avi", 2, "mjpeg").read_bytes()
    assert b"Camera" in stored
    clip.write_bytes(stored.replace(b"Camera", "Caméra".encode("latin-1")))
    assert len(played(clip)) == 2


def test_a_name_is_never_taken_for_an_address(tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not predict(video(Path("12:30.mp4"), 1), out).failures


def test_without_the_extra_photos_are_still_done(tmp_path, out, monkeypatch):
    video(tmp_path / "in/a.mp4", 1)
    still = photo(tmp_path / "in/a.jpg")
    monkeypatch.setitem(sys.modules, "av", None)
    assert predict(tmp_path / "in", out, videos=False) == ({still: out / "a.png"}, {})
    with pytest.warns(UserWarning, match=r"a\.mp4 is left out.*\[video\] extra"):
        assert list(predict(tmp_path / "in", out, overlays=True).masks) == [still]


def test_someone_elses_frames_are_left(tmp_path, out):
    photo(out / "a.mp4/000003.png")
    with pytest.raises(FileExistsError, match=r"000003\.png"):
        predict(video(tmp_path / "a.mp4"), out)


def test_the_command(tmp_path, out, capsys):
    video(tmp_path / "in/x/a.mp4")
    photo(tmp_path / "in/y/a.jpg")
    words = f"predict {tmp_path / 'in'} -o {out} --model cards:red_finder --iters 0".split()
    assert main([*words, "--every", "0"]) == 1
    assert "every must be" in capsys.readouterr().err and not out.exists()
    assert main([*words, "--no-videos"]) == 0
    assert list(files(out, "*.png")) == ["y/a.png"]
    assert main([*words, "--overlays", "--every", "4"]) == 0
    assert "Masks for 1 photo and 1 video" in capsys.readouterr().out
    assert files(out / "overlays").keys() == {"x/a.every-4.mp4", "y/a.jpg"}


def test_runs_that_fail_midway_resume_in_two_processes(tmp_path, out, monkeypatch):
    def failing(owner, name, after):
        calls, usual = iter(range(after)), getattr(owner, name)

        def counted(*args):
            if next(calls, None) is None:
                raise MemoryError
            return usual(*args)

        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(owner, name, counted)
            predict(card, out, overlays=True)

    def results(folder):
        found = files(folder).items()
        return {name: path.read_bytes() for name, path in found if ".json" not in name}

    card = video(tmp_path / "card/a.mp4", 9).parent
    failing(camotta.Adapter, "run", 3)
    done = stamps(out)
    failing(drawing, "overlay", 4)
    assert len(done) == 3 and not files(out / "overlays")
    for name in ("x/a", "y/a"):
        video(card / f"{name}.mp4", 5)
        photo(card / f"{name}.jpg")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", cards.__file__, card, out]
    subprocess.run(command, check=True, timeout=300)
    predict(card, tmp_path / "whole", overlays=True)
    assert results(out) == results(tmp_path / "whole")
    assert stamps(out).items() > done.items()
    assert (out / "predictions-1.jsonl").read_text().count("\n") == 6
