"""Videos, decoded by PyAV. Only the frames that the model gets are kept in memory."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from hookrun.common.schema import Config
from hookrun.data import pictures
from hookrun.data.feeding import Feeder
from hookrun.data.media import Form, Medium, accepted_form, check_size, import_extra
from hookrun.models.loaded import LoadedModel
from hookrun.tensors.batch import Arguments, Sample

USUAL_FRAMES = 16
MAX_FRAMES = 100_000  # in a file, since all are decoded
# Left out are the playlists, which would make FFmpeg open other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi,mpeg,mpegts,mpegvideo,ogg,flv,asf"}


class Video(NamedTuple):
    frames: NDArray[np.uint8]  # (time, height, width, 3), upright
    numbers: list[int]  # of each in the file, from 0
    times: list[float]  # in seconds from the file's first frame


class Videos(Medium):
    holds = "videos"
    suffixes = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ogv", ".flv", ".wmv")
    keys = (*pictures.KEYS, "frames", "frame_step")

    def __init__(self, config: Config, loaded: LoadedModel, feeder: Feeder) -> None:
        super().__init__(config, loaded, feeder)
        self._av = import_extra("av", "video", "videos")
        self._count = self._keys.frames or self._spec.frames or USUAL_FRAMES
        self._by_frame = self._spec.takes != "videos" and not self._spec.transform_is_users
        self._form: Form = _channels_first
        self.settings = {"frames": self._count, "frame_step": self._keys.frame_step}

    def decode(self, path: str) -> Video:
        try:
            video, total = self._read(path, self._packets(path))
            return video or self._read(path, total)[0] or _fail("its frames cannot be counted")
        except self._av.FFmpegError as error:
            raise ValueError(f"it is damaged, or not a video that FFmpeg reads ({error.strerror})") from None

    def _packets(self, path: str) -> int:
        """Nearly always the number of frames, and found without decoding."""
        with open(path, "rb") as file, self._av.open(file, container_options=_CONTAINERS) as container:
            stream = container.streams.video[0] if container.streams.video else _fail("it has no video stream")
            if stream.frames > MAX_FRAMES:
                _fail(f"at {stream.frames:,} frames it is over the limit of {MAX_FRAMES:,}")
            check_size((self._count, stream.height, stream.width))
            count = 0
            for packet in container.demux(stream):
                count += packet.size > 0
                if count > MAX_FRAMES:
                    _fail(f"it is over the limit of {MAX_FRAMES:,} frames")
                if packet.is_corrupt:
                    _fail(f"it is damaged or cut short, at frame {count:,}")
            if count < stream.frames and "mp4" in container.format.name:  # an AVI file also counts dropped frames
                _fail(f"it is cut short, at {count:,} of {stream.frames:,} frames")
            return count

    def _read(self, path: str, expected: int) -> tuple[Video | None, int]:
        """The video, if it has the `expected` number of frames, and the number that it has."""
        numbers, kept, total, start = self._chosen(expected), {}, 0, None
        with open(path, "rb") as file, self._av.open(file, container_options=_CONTAINERS) as container:
            stream = container.streams.video[0]
            for total, frame in enumerate(container.decode(stream), 1):
                if frame.is_corrupt:
                    _fail(f"it is damaged at frame {total:,}")
                time = (total - 1) / float(stream.guessed_rate or 1) if frame.time is None else frame.time
                start = time if start is None else start
                if total - 1 in numbers:
                    upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                    kept[total - 1] = upright, time - start
        if total == 0:
            _fail("it has no frames")
        if total != expected:
            return None, total
        return Video(np.stack([kept[n][0] for n in numbers]), numbers, [kept[n][1] for n in numbers]), total

    def _chosen(self, total: int) -> list[int]:
        """Evenly from the first frame to the last, or a clip from the middle. A short video's frames are repeated."""
        if (step := self._keys.frame_step) is None:
            return [round(number) for number in np.linspace(0, total - 1, self._count)]
        start = max(total - 1 - step * (self._count - 1), 0) // 2
        return [min(start + step * place, total - 1) for place in range(self._count)]

    def settle(self, contents: Iterable[Video], module: nn.Module) -> None:
        if self._by_frame and (first := next(iter(contents), None)):
            self._form = accepted_form(module, self._pictures(first, Sample(0, "")), [_channels_first, _time_first])

    def prepare(self, content: Video, sample: Sample) -> Arguments:
        sample.over_time = True
        sample.facts["frames"] = torch.tensor(content.numbers)
        sample.facts["frame_times"] = torch.tensor(content.times, dtype=torch.float64)
        if self._by_frame:
            return Arguments((self._form(self._pictures(content, sample)),), {})
        frames = torch.from_numpy(content.frames).permute(0, 3, 1, 2).contiguous()
        return self._call(self._feeder.transform(frames, sample))

    def _pictures(self, video: Video, sample: Sample) -> Tensor:
        """(time, channel, height, width), each frame preprocessed as a picture."""
        return torch.stack([self._feeder.transform(Image.fromarray(frame), sample) for frame in video.frames])


def _channels_first(frames: Tensor) -> Tensor:
    return frames.transpose(0, 1).contiguous()


def _time_first(frames: Tensor) -> Tensor:
    return frames


def _fail(reason: str) -> Any:
    raise ValueError(reason)
