"""The page's proxy video: one H.264 packet per frame, which the browser decodes with WebCodecs.

A <video> element does not report the exact frame that it shows, whereas packets can be counted.
"""

import base64

import av
from av.video.frame import PictureType
from av.video.reformatter import Colorspace

from hvx.video.encoding.conversion import create_yuv_scaler
from hvx.video.source import DecodedFrame, VideoSource

GOP_SIZE = 12  # The keyframe interval, which is the number of frames that a seek decodes.
_MAX_SIDE_PIXELS = 1280
_X264_COLOR_PARAMS = "colormatrix=bt709:colorprim=bt709:transfer=iec61966-2-1"


class ProxyEncoder:
    def __init__(self, video: VideoSource) -> None:
        scale = min(_MAX_SIDE_PIXELS / max(size := (video.width, video.height)), 1)
        self.scale_frame, self.frame_count = create_yuv_scaler("yuv420p"), 0
        self.codec = av.VideoCodecContext.create("libx264", "w")
        self.codec.width, self.codec.height = (max(2 * round(side * scale / 2), 2) for side in size)
        self.codec.pix_fmt = "yuv420p"
        self.codec.thread_type = "SLICE"  # Frame threading would delay packets.
        self.codec.time_base = 1 / video.rate.limit_denominator(1001)
        self.codec.options = {
            "preset": "superfast",
            "tune": "zerolatency",  # Emit each frame's packet immediately.
            "profile": "baseline",
            "crf": "25",
            "x264-params": f"keyint={GOP_SIZE}:scenecut=0:{_X264_COLOR_PARAMS}",
        }

    def encode_frame(self, frame: DecodedFrame) -> str:
        """Return the packet for `frame`, in Base64."""
        size = self.codec.width, self.codec.height
        image = self.scale_frame(frame.image, *size, dst_colorspace=Colorspace.ITU709)
        image.pts, image.time_base = self.frame_count, self.codec.time_base
        image.pict_type = PictureType.NONE
        self.frame_count += 1
        (packet,) = self.codec.encode(image)
        return base64.b64encode(bytes(packet)).decode()
