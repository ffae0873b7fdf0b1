"""Read and write video. The one place that imports PyAV, which is an extra."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from camotta.imaging.photos import check_size

SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".m2ts", ".m4v", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"),
}
# By the signs of the first four entries of FFmpeg's display matrix, row by row.
_UPRIGHT = {
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
# Some formats only estimate their duration.
_SECONDS_OF_SLACK = 1
_TICK = Fraction(1, 90_000)
# A demuxer may resynchronize after an error, or repeat it forever.
_MAX_CONSECUTIVE_DEMUX_ERRORS = 100


class Frame(NamedTuple):
    """`number` and `seconds` count from 0. `picture()` converts it to upright, 8-bit RGB.

    A packet that cannot be decoded leaves a gap in the numbers.
    """

    number: int
    seconds: float
    picture: Callable[[], Image.Image]


def _av() -> ModuleType:
    try:
        import av
    except ImportError as error:
        raise ImportError("Video needs PyAV: install camotta's [video] extra.") from error
    return av


class Video:
    """An open video. If it is damaged, `frames` yields every decodable frame and then raises."""

    def __init__(self, container: Any) -> None:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        self._container, self._stream = container, container.streams.best("video")
        self.rate = _fraction(self._stream.guessed_rate, default=25)
        self.pixel_aspect = _fraction(self._stream.sample_aspect_ratio, default=1)
        self.stated_frames: int | None = self._stream.frames or None
        self._turn: Image.Transpose | None = None
        self._is_damaged = False
        self._lost_packet_count = 0

    def frames(self) -> Iterator[Frame]:
        interval = float(1 / self.rate)
        start, seconds, previous_number = None, -interval, -1
        for number, frame in self._decode_frames():
            check_size(frame.width, frame.height)
            elapsed = (number - previous_number) * interval
            if previous_number < 0:
                start = None if frame.time is None else frame.time - number * interval
                self._orient(frame.side_data.get("DISPLAYMATRIX"))
            # Times may be missing, or start again where two recordings were joined.
            stated = seconds if start is None or frame.time is None else frame.time - start
            seconds = stated if stated > seconds + _TICK else seconds + elapsed
            previous_number = number
            yield Frame(number, seconds, partial(self._picture, frame))
        if self._is_damaged:
            count = self._lost_packet_count
            detail = f", and {count} of its video packets cannot be decoded" if count else ""
            raise ValueError(f"it is cut short or damaged{detail}")
        if previous_number < 0:
            raise ValueError("it holds no frame")

    def _decode_frames(self) -> Iterator[tuple[int, Any]]:
        """Yield each frame with its index in presentation order, counting lost packets."""
        index, lost_timestamps = 0, list[float]()
        for packet in self._read_packets():
            try:
                frames = None if packet.is_corrupt else packet.decode()
            except _av().FFmpegError:
                frames = None
            if frames is None:
                self._is_damaged = True
                self._lost_packet_count += 1
                lost_timestamps.append(-math.inf if packet.pts is None else packet.pts)
            for frame in frames or ():
                self._is_damaged |= frame.is_corrupt
                timestamp = math.inf if frame.pts is None else frame.pts
                later_timestamps = [each for each in lost_timestamps if each > timestamp]
                index += len(lost_timestamps) - len(later_timestamps)
                lost_timestamps = later_timestamps
                yield index, frame
                index += 1

    def _read_packets(self) -> Iterator[Any]:
        """Yield the video stream's packets, ending with one that flushes the decoder."""
        av, container, end_seconds, error_count = _av(), self._container, 0.0, 0
        while error_count < _MAX_CONSECUTIVE_DEMUX_ERRORS:
            try:
                # Audio is read too, as the file may be cut there, or audio may outlast the video.
                for packet in container.demux():
                    error_count = 0
                    if packet.pts is not None and packet.time_base:
                        end = (packet.pts + (packet.duration or 0)) * packet.time_base
                        end_seconds = max(end_seconds, float(end))
                    self._is_damaged |= packet.is_corrupt
                    if packet.stream.index == self._stream.index:
                        yield packet
                break
            except av.FFmpegError:
                self._is_damaged = True
                error_count += 1
        else:
            (flush_packet := av.Packet()).stream = self._stream
            yield flush_packet
        duration = (container.duration or 0) / av.time_base
        self._is_damaged |= end_seconds + _SECONDS_OF_SLACK < duration

    def _orient(self, matrix: Any) -> None:
        if matrix is not None:
            signs = np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]])
            self._turn = _UPRIGHT.get(tuple(signs.tolist()))
            if signs[0] == 0:
                self.pixel_aspect = 1 / self.pixel_aspect

    def _picture(self, frame: Any) -> Image.Image:
        picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
        return picture if self._turn is None else picture.transpose(self._turn)


def _fraction(value: Any, default: int) -> Fraction:
    return Fraction(value.numerator, value.denominator) if value else Fraction(default)


@contextmanager
def opened(path: Path) -> Iterator[Video]:
    """Whatever is wrong with the file becomes a `ValueError` that names it."""
    av = _av()
    try:
        # FFmpeg would take the start of a relative name such as 12:30.mp4 for a protocol.
        with av.open(str(path.absolute())) as container:
            yield Video(container)
    except (av.FFmpegError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", error)
        raise ValueError(f"Cannot read the video {path}: {cause}") from error


def write(
    file: BinaryIO,
    pictures: Iterable[tuple[float, Image.Image]],
    rate: Fraction,
    pixel_aspect: Fraction = Fraction(1),
) -> None:
    """H.264 in MP4, which browsers and players take. Each picture comes with its time."""
    av = _av()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast"})
        codec = stream.codec_context
        codec.pix_fmt, codec.time_base = "yuv420p", _TICK
        # Untagged, large videos are played with other colours than small ones.
        codec.colorspace = av.video.reformatter.Colorspace.ITU709
        # With B-frames, a video whose frames are unevenly spaced states a wrong duration.
        codec.max_b_frames = 0
        for seconds, picture in pictures:
            if not codec.is_open:
                # The format needs even sides.
                codec.width, codec.height = (side + side % 2 for side in picture.size)
                codec.sample_aspect_ratio = pixel_aspect
            frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24").reformat(
                codec.width, codec.height, codec.pix_fmt, dst_colorspace="ITU709"
            )
            frame.pts, frame.time_base = round(seconds / _TICK), _TICK
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
