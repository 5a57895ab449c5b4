import pytest

from hvx.errors import HvxError
from hvx.jobs.detections_file import read_detections

MOT_TEXT = "2,4,21,11,30.5,60,0.5,-1,-1,-1\n1,-1,11,21,30,60,1,-1,-1,-1\n"
EXPECTED_BOXES = [[0, -1, 10, 20, 40, 80, 1], [1, 4, 20, 10, 50.5, 70, 0.5]]


@pytest.fixture
def parse_detections(tmp_path):
    def parse_detections(text, *arguments):
        (tmp_path / "det.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_detections(tmp_path / "det.txt", *arguments)

    return parse_detections


@pytest.mark.parametrize(
    "text",
    [
        MOT_TEXT,
        "\ufeff" + MOT_TEXT.replace("\n", "\r\n\r\n"),
        MOT_TEXT.replace(",", " "),
        MOT_TEXT.replace(",", ", "),
        MOT_TEXT.replace(",", "\t"),
        MOT_TEXT.replace(",", ";").replace(".", ",") + ";;;;;;;\n",
        "My boxes\nframe,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n" + MOT_TEXT,
        "2.0e+00,4.0,21,11,30.5,60,0.5\n1,-1,11,21,30,60\n# done\n",
        MOT_TEXT.replace("60,1,", "60,-1,") + "3,9,1,1,5,5,0,7,1\n",
        "frame,track_id,x_center,y_center,width,height,confidence\n"
        "2,4,36.25,41,30.5,60,0.5\n1,,26,51,30,60,1\n",
        "Score;ID;Frame no.;x1;y1;x2;y2\n0,5;4;2;21;11;51,5;71\n1;-1;1;11;21;41;81\n",
        "# frame id x0 y0 x1 y1 conf\n2 4 21 11 51.5 71 0.5\n1 -1 11 21 41 81 1\n",
        ",name,frame,id,ymin,xmin,ymax,xmax,conf\n0,Person,2,4,11,21,71,51.5,.5\n"
        "1,car,1,9,1,1,9,9,1\n2,person,1,-1,21,11,81,41,1\n",
        "2,4,21,11,30.5,60,0.5,1,0.8\n1,-1,11,21,30,60,1,1,1\n1,9,5,5,9,9,1,3,0.25\n",
        "2,4,21,11,30.5,60,0.5,0,7\n1,-1,11,21,30,60,1,0,3\n1,9,5,5,9,9,1,1,2\n",
        "2,4,21,11,30.5,60,0.5,4,5.51,0\n1,-1,11,21,30,60,1,1,2.07,0\n",
    ],
)
def test_supported_formats_give_the_same_boxes(parse_detections, text):
    assert parse_detections(text, (96, 96), 2).tolist() == EXPECTED_BOXES


def test_empty_file_has_no_boxes(parse_detections):
    assert parse_detections("").shape == (0, 7)


def test_id_zero_is_remapped(parse_detections):
    assert parse_detections("1,0,1,1,9,9\n1,1,5,5,9,9\n")[:, 1].tolist() == [2, 1]
    assert parse_detections("1,0,1,1,9,9\n1,0,5,5,9,9\n")[:, 1].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,1,5,5,9,9\n", "line 1: .* counts from 1"),
        (MOT_TEXT + "3,1,5,5,9\n", "line 3: there are 5 fields"),
        (MOT_TEXT + '3,1,"1,100",5,9,9\n', "line 3: the left is '1,100'"),
        (MOT_TEXT + "3,1,5,nan,9,9\n", "line 3: the top is 'nan'"),
        (MOT_TEXT + "3,1.5,5,5,9,9\n", "line 3: the id is '1.5'"),
        (MOT_TEXT + "3,1,5,5,-9,9\n", "line 3: the box has no area"),
        (MOT_TEXT + "2,4,5,5,9,9\n", "line 3: id 4 has a second box on frame 2"),
        ("frame,id,cx,cy,x2,y2\n" + MOT_TEXT, "line 1: the columns are"),
        ("time,id,x,y,w,h\n" + MOT_TEXT, "line 1: the columns are"),
        ("frame,x,y,w,h,label\n1,5,5,9,9,car\n", "classes car, and none is known"),
        ("1,1,0.5,0.5,0.1,0.3\n", "in pixels"),
        ('[{"frame": 1}]', "not MOT text"),
        (MOT_TEXT.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_file_error_names_line_and_cause(parse_detections, text, cause):
    with pytest.raises(HvxError, match=cause):
        parse_detections(text)


def format_track(format_box):
    return "".join(f"{n},1,{format_box(n)}\n" for n in range(1, 21))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_track(lambda n: "900,100,50,120"), "20 of 20 boxes are outside the 640×480 frame"),
        ("31,1,5,5,9,9\n", "past the last frame, 30"),
        (format_track(lambda n: "400,100,460,300"), "corners"),
        (format_track(lambda n: f"{5 * n},20,{5 * n + 60},200"), "corners"),
        ("frame,id,x,y,w,h\n" + format_track(lambda n: "400,100,460,300"), "corners"),
    ],
)
def test_boxes_inconsistent_with_video_are_rejected(parse_detections, text, cause):
    with pytest.raises(HvxError, match=cause):
        parse_detections(text, (640, 480), 30)


@pytest.mark.parametrize(
    "format_box", [lambda n: f"{5 * n},20,400,450", lambda n: f"{560 + 5 * n},100,60,400"]
)
def test_large_box_and_box_leaving_frame_are_accepted(parse_detections, format_box, caplog):
    assert len(parse_detections(format_track(format_box), (640, 480), 15)) == 20
    assert "5 of 20 boxes are past the last frame" in caplog.text
