"""Network streams that fail, recover or cannot be opened, and credentials in errors."""

import json
import shutil
import socket
import ssl
import subprocess
import time
from pathlib import Path
from threading import Event, Thread

import av
import numpy as np
import pytest
from fake_models import FakePipeline, command_fixture, draw_frame, write_clip  # noqa: F401
from hls_server import DISCONNECT, TRUNCATE, build_playlist, encode_hls, serve_files
from recording_checks import (
    assert_no_secrets,
    assert_recorded_frames,
    get_result_directory,
)
from stream_server import SECRETS, encode_stream

import hvx
from hvx.video.capture import mask_secrets, parse_live_source, recorder
from hvx.video.capture.__main__ import RecordingSession
from hvx.video.capture.receiver import Receiver

pytestmark = pytest.mark.usefixtures("hvx_command")


@pytest.fixture(autouse=True)
def _configure_network(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(recorder, "STALL_TIMEOUT_SECONDS", 0.5)


@pytest.fixture
def tls_context():
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out server.pem"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem", "key.pem")
    return context


@pytest.fixture
def host():
    with serve_files({}) as url:
        yield url.rpartition("@")[2]


def read_gaps():
    summary = json.loads((get_result_directory() / "summary.json").read_text())
    return [tuple(gap.values()) for gap in summary["recording_gaps"]]


@pytest.mark.filterwarnings("ignore:The demuxer did not use")
def test_udp_overrun_is_a_gap_and_not_the_end(capfd):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    data = encode_stream(300)
    source = parse_live_source(f"udp://127.0.0.1:{address[1]}?fifo_size=100&localaddr=127.0.0.1")
    receiver, is_overrun = Receiver(source, 2, Event()), Event()

    def send_datagrams():
        time.sleep(0.3)
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for offset in range(0, len(data), 188):
                sender.sendto(data[offset : offset + 188], address)
                time.sleep(0.001)
                if offset > 0.8 * len(data):
                    is_overrun.set()

    sender = Thread(target=send_datagrams)
    sender.start()
    # Until the session records, nothing consumes the receiver's frames.
    assert is_overrun.wait(30)
    session = RecordingSession(receiver, Path("udp.mkv"), 29, 30)
    session.record_frames()
    sender.join()
    events = map(json.loads, capfd.readouterr().out.splitlines())
    gap_durations = [event["gap"][2] for event in events if "gap" in event]
    assert (session.seconds, session.failure) == (pytest.approx(29), "")
    assert sum(gap_durations) > 5
    assert session.frame_count / 10 + sum(gap_durations) == pytest.approx(29, abs=0.5)


def test_hls_retries_segments_and_playlist_without_loss(hvx_command, capfd):
    playlists = [build_playlist([0, 1]), 503, DISCONNECT, build_playlist(range(4), has_end=True)]
    responses = {
        "index.m3u8": [503, *playlists],
        "index1.ts": [503, 503, None],
        "index2.ts": [DISCONNECT, DISCONNECT, TRUNCATE, None],
    }
    with serve_files(encode_hls("hls", 4), responses) as url:
        assert hvx_command(f"input={url}/index.m3u8", "export=[]") is None
    assert_recorded_frames(range(40))
    assert (hvx.load(get_result_directory()).complete, read_gaps()) == (True, [])
    assert_no_secrets(capfd.readouterr())


@pytest.mark.parametrize(
    "responses",
    [
        {"index2.ts": [404]},
        {"index2.ts": [503]},
        {"index.m3u8": [build_playlist([0, 1]), 503, build_playlist([3], has_end=True)]},
    ],
    ids=["missing", "unavailable", "expired"],
)
def test_hls_reports_a_lost_segment_as_a_gap(hvx_command, capfd, responses):
    with serve_files(encode_hls("hls", 4), responses) as url:
        assert hvx_command(f"input={url}/index.m3u8", "export=[]") is None
    indices = [*range(20), *range(30, 40)]
    assert "http://*** has a gap at 2.0 s, before frame 20: 1.0 s missing" in capfd.readouterr().err
    assert_recorded_frames(indices)
    assert hvx.load(get_result_directory()).times() == pytest.approx(np.array(indices) / 10)
    assert read_gaps() == [(20, 2, 1)]


@pytest.mark.parametrize(
    ("responses", "cause"),
    [
        ({"index2.ts": [503], "index3.ts": [503]}, "503), and did not recover within 1.5 s"),
        ({"index.m3u8": [build_playlist([0, 1]), DISCONNECT]}, "did not recover within 1.5 s"),
        ({"index.m3u8": [build_playlist([0, 1])]}, "sent no segment for 1.5 s"),
        ({"index2.ts": [404], "index3.ts": [404]}, "ended with missing segments (HTTP status 404)"),
    ],
    ids=["unavailable", "disconnected", "stalled", "missing"],
)
def test_hls_failure_leaves_an_incomplete_result(hvx_command, capfd, responses, cause):
    with serve_files(encode_hls("hls", 4), responses) as url:
        error = hvx_command(f"input={url}/index.m3u8")
    assert cause in error
    assert_recorded_frames(range(20))
    assert not json.loads((get_result_directory() / "summary.json").read_text())["complete"]
    assert len(hvx.load(get_result_directory(), partial=True)) == 20
    assert (get_result_directory() / "overlay.mp4").exists()
    assert_no_secrets(error, capfd.readouterr())


def test_hls_failure_is_reported_when_masks_are_finished_later(hvx_command, monkeypatch):
    def fail_to_load(*_):
        raise hvx.HvxError("there are no weights")

    responses = {"index1.ts": [404], "index3.ts": [404]}
    with serve_files(encode_hls("hls", 4), responses) as url, monkeypatch.context() as patch:
        patch.setattr(FakePipeline, "__init__", fail_to_load)
        assert "no weights" in hvx_command(f"input={url}/index.m3u8")
    assert "ended with missing segments" in hvx_command(
        f"input={get_result_directory()}", "export=[]"
    )
    assert (hvx.load(get_result_directory(), partial=True).complete, read_gaps()) == (
        False,
        [(10, 1, 1)],
    )


def test_hls_follows_a_restarted_server(hvx_command, capfd):
    playlists = [build_playlist([2, 3], 50), DISCONNECT, build_playlist([0, 1], has_end=True)]
    with serve_files(encode_hls("hls", 4), {"index.m3u8": playlists}) as url:
        assert hvx_command(f"input={url}/index.m3u8", "export=[]") is None
    assert_recorded_frames([*range(20, 40), *range(20)])
    assert "gap at 2.0 s, before frame 20: its timestamps restart" in capfd.readouterr().err


@pytest.mark.parametrize("playlist_name", ["index.m3u8", "playlist"])
def test_hls_reads_segments_without_an_extension(hvx_command, playlist_name):
    files = {name.removesuffix(".ts"): data for name, data in encode_hls("hls", 2).items()}
    files[playlist_name] = files["index.m3u8"].replace(b".ts", b"")
    with serve_files(files) as url:
        assert hvx_command(f"input={url}/{playlist_name}", "export=[]") is None
    assert_recorded_frames(range(20))


@pytest.mark.parametrize(
    "options",
    [
        {"hls_segment_type": "fmp4"},
        {"hls_flags": "single_file"},
        {"hls_key_info_file": "key_info"},
    ],
    ids=["fmp4", "byte_ranges", "aes"],
)
def test_hls_reads_each_segment_type_through_a_redirect_and_variants(hvx_command, options):
    Path("key").write_bytes(key := bytes(range(16)))
    Path("key_info").write_text("key\nkey\n")
    variants = (f"#EXT-X-STREAM-INF:BANDWIDTH=1\n{name}.m3u8\n" for name in ("broken", "index"))
    files = encode_hls("hls", 2, options)
    files |= {"key": key, "master.m3u8": "".join(["#EXTM3U\n", *variants]).encode()}
    files = {f"cdn/{name}": data for name, data in files.items()}
    with serve_files(files, {"live.m3u8": ["/cdn/master.m3u8"]}) as url:
        assert hvx_command(f"input={url}/live.m3u8", "export=[]") is None
    assert_recorded_frames(range(20))


def test_hls_does_not_open_local_files(hvx_command):
    uri = write_clip(Path("local.ts")).absolute().as_uri().encode()
    playlist = build_playlist([0], has_end=True).replace(b"index0.ts", uri)
    with serve_files({"index.m3u8": playlist}) as url:
        assert "http://*** failed" in hvx_command(f"input={url}/index.m3u8")
    assert not list(Path().glob("outputs/*"))


@pytest.mark.parametrize(
    ("scheme", "name"), [("https", "index.m3u8"), ("https", "index0.ts"), ("rtsps", "main")]
)
def test_self_signed_certificate_is_named_and_can_be_trusted(
    hvx_command, monkeypatch, tls_context, scheme, name
):
    monkeypatch.setattr(recorder, "STALL_TIMEOUT_SECONDS", 2)
    with serve_files(encode_hls("hls", 1), tls_context=tls_context) as url:
        argument = f"input={url.replace('https', scheme)}/{name}"
        error = hvx_command(argument)
        assert "certificate verification failed" in error
        assert "SSL_CERT_FILE" in error
        assert_no_secrets(error)
        monkeypatch.setenv("SSL_CERT_FILE", "server.pem")
        error = hvx_command(argument, "export=[]")
    if scheme == "rtsps":
        # The handshake succeeds, and the server then rejects the RTSP request.
        assert "certificate" not in error
    else:
        assert error is None
        assert_recorded_frames(range(10))


@pytest.mark.skipif(av.ContainerFormat("dash").is_input, reason="this build reads DASH")
def test_dash_error_names_the_missing_demuxer(hvx_command):
    manifest = b'<?xml version="1.0"?><MPD profiles="urn:mpeg:dash:profile:isoff-live:2011"></MPD>'
    with serve_files({"manifest": manifest}) as url:
        error = hvx_command(f"input={url}/manifest")
    assert "PyAV's FFmpeg build lacks the DASH demuxer" in error
    assert "password" not in error


@pytest.mark.parametrize("scheme", ["srt", "rstp"])
def test_error_names_the_missing_protocol(hvx_command, scheme):
    with serve_files({}) as url:
        error = hvx_command(f"input={url.replace('http', scheme)}")
    assert f"PyAV's FFmpeg build lacks the {scheme} protocol" in error
    assert_no_secrets(error)


@pytest.mark.parametrize("options", [{}, {"video_size": "640x480"}])
def test_directshow_device_path_keeps_its_question_mark(options):
    device = r"video=@device_pnp_\\?\usb#vid_046d&pid_0825#{65e8773d-8f56}\global"
    source = parse_live_source(f"dshow:{device}" + "?video_size=640x480" * bool(options))
    assert (source.format, source.address, source.options) == ("dshow", device, options)


URL_TEMPLATES = [
    "{}:{}@{host}/{}?key={}",
    "{}:{}/+@{host}/{}/{}" + "x" * 300,
    "//{}:{}@{host}/{}/{}",
    "door rtsp://{}:{}@{host}/{}/{}",
    "[rtsp://{}:{}@{host}/{},{}]",
    "rtsp://{}:{}@{host}/{}/{}",
]


@pytest.mark.parametrize("template", URL_TEMPLATES, ids=range(len(URL_TEMPLATES)))
def test_credentials_are_masked_wherever_a_file_is_expected(hvx_command, capfd, host, template):
    assert_no_secrets(mask_secrets(template.format(*SECRETS, host="127.0.0.1")))
    url, frames = template.format(*SECRETS, host=host), [draw_frame(0)]
    Path("list.txt").write_text(url)
    errors = [hvx_command("input=list.txt")]
    Path("list.txt").unlink()
    if not url.startswith("rtsp"):
        errors += [hvx_command(f"input={url}"), hvx_command(url)]
    write_clip(Path("clip.mp4"), 1)
    errors.append(hvx_command("input=clip.mp4", f"output={url}"))
    for call in (
        lambda: hvx.load(url),
        lambda: hvx.extract(url),
        lambda: hvx.extract(Path(url), output="out"),
        lambda: hvx.extract(frames, output=url),
        lambda: hvx.extract(frames, detections=url),
        lambda: hvx.Extractor(prompts=url),
    ):
        with pytest.raises(hvx.HvxError) as caught:
            call()
        errors.append(f"{caught.value} {caught.value.__context__}")
    assert all("***" in error for error in errors)
    assert_no_secrets(errors, capfd.readouterr())


@pytest.mark.parametrize(
    "text",
    ["C:/clips/a@2x.mp4", r"C:\clips\a@2x.mp4", "me@lab/a.mp4", "12:30@*.mp4", "${oc.env:U}@lab/a"],
)
def test_paths_without_credentials_are_not_masked(text):
    assert mask_secrets(text) == text


@pytest.mark.skipif("sys.platform == 'win32'", reason="needs a colon in a file name")
def test_existing_file_that_resembles_credentials_is_read(hvx_command):
    write_clip(Path("clips/12:30@door.mp4"), 2)
    Path("clips/list.txt").write_text("12:30@door.mp4")
    assert hvx_command("input=clips/list.txt", "export=[]") is None
    assert len(hvx.load(get_result_directory())) == 2


def test_stream_rejects_follow_top():
    with pytest.raises(hvx.HvxError, match=r"follow\.top= needs the whole video"):
        hvx.Extractor(overrides={"follow.top": 1}).stream([draw_frame(0)])


def test_call_accepts_tuples_for_lists():
    frames, extractor = (draw_frame(0), draw_frame(1)), hvx.Extractor()
    volumes = extractor(frames, output="out", export=("mot", "people"), people=(1,))
    assert {"mot", "people"} <= {path.stem for path in volumes.folder.iterdir()}
    assert len(extractor(frames, prompts=({"drop": 1},)).people) == len(volumes.people) - 1
