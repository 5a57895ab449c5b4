"""HTTP routes. Every path starts with a random token, since any local process can connect."""

import secrets
from contextlib import closing
from typing import Any

from flask import Flask, Response, abort, redirect, render_template, request, send_from_directory
from werkzeug.exceptions import HTTPException

from hvx.errors import HvxError
from hvx.jobs.result_directory import ResultConflictError
from hvx.results.volumes import Volumes
from hvx.review.appearance import compute_appearance
from hvx.review.export import STATIC_DIRECTORY, encode_frame_masks, format_script
from hvx.review.proxy import GOP_SIZE, ProxyEncoder
from hvx.review.results import ResultCatalog
from hvx.review.timeline import describe_result

_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_app(catalog: ResultCatalog) -> tuple[Flask, str]:
    """Return the app, and the path of its index page."""
    app, base_path = Flask(__name__, static_folder=None), f"/{secrets.token_urlsafe(24)}/"
    # Allow any port, since the local end of a tunnel may use a different one.
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=4 << 20)
    result_path = f"{base_path}<int(max={len(catalog.directories) - 1}):index>/"

    @app.before_request
    def authorize_request() -> None:
        prefix = request.path.encode()[: len(base_path)]
        has_token = secrets.compare_digest(prefix, base_path.encode())
        if request.origin not in (None, f"http://{request.host}") or not has_token:
            abort(403, "Open the URL that hvx.review printed.")

    @app.after_request
    def add_security_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        return response

    @app.errorhandler(HvxError)
    def handle_hvx_error(error: HvxError) -> Any:
        return {"error": str(error)}, 409 if isinstance(error, ResultConflictError) else 400

    @app.errorhandler(HTTPException)
    def handle_http_error(error: HTTPException) -> Any:
        return {"error": error.description}, error.code

    @app.get(base_path)
    def get_index_page() -> Any:
        if catalog.is_single_result:
            return redirect(f"{base_path}0/")
        html = render_template("results.html", name=catalog.root, rows=catalog.list_results())
        # A file name that is not valid UTF-8 contains surrogates, which a strict encoder rejects.
        return html.encode("utf-8", "backslashreplace")

    @app.get(result_path)
    def get_review_page(index: int) -> Any:
        catalog.get_session(index)
        return send_from_directory(STATIC_DIRECTORY, "review.html")

    @app.get(f"{result_path}review/<name>")
    def get_static_file(index: int, name: str) -> Any:
        name = "served.js" if name == "backend.js" else name
        # The Windows registry may map .js to another MIME type.
        mimetype = "text/javascript" if name.endswith(".js") else None
        return send_from_directory(STATIC_DIRECTORY, name, mimetype=mimetype)

    @app.get(f"{result_path}review/result.js")
    def get_result_script(index: int) -> Any:
        with (session := catalog.get_session(index)).open_volumes() as volumes:
            result = describe_result(volumes, session.video.path.name)
        result |= {"state": session.get_state(), "alone": catalog.is_single_result}
        return Response(format_script("const RESULT", result), mimetype="text/javascript")

    @app.get(f"{result_path}state")
    def get_state(index: int) -> Any:
        return catalog.get_session(index).get_state(request.args.get("version"))

    @app.get(f"{result_path}packets/<int:gop_index>")
    def get_packets(index: int, gop_index: int) -> Any:
        with (session := catalog.get_session(index)).open_volumes() as volumes:
            frames, encoder = _get_gop_frames(volumes, gop_index), ProxyEncoder(session.video)
        decoded = session.video.decode_frames(frames.start, frames.stop, sdr=True)
        return [encoder.encode_frame(frame) for frame in decoded]

    @app.get(f"{result_path}masks/<int:gop_index>")
    def get_masks(index: int, gop_index: int) -> Any:
        with catalog.get_session(index).open_volumes() as volumes:
            return [encode_frame_masks(volumes, n) for n in _get_gop_frames(volumes, gop_index)]

    @app.get(f"{result_path}appearance/<int:person_id>/<int:frame>")
    def get_appearance(index: int, person_id: int, frame: int) -> Any:
        with (session := catalog.get_session(index)).open_volumes() as volumes:
            frame = _validate_frame(volumes, frame)
            with closing(session.video.decode_frames(frame, frame + 1, sdr=True)) as decoded:
                return compute_appearance(volumes, next(decoded), person_id)

    @app.post(f"{result_path}preview")
    def preview_edit(index: int) -> Any:
        return catalog.get_session(index).preview_edit(_get_field("entries", list))

    @app.post(f"{result_path}<any(prefetch, edit, checkout, export):action>")
    def run_action(index: int, action: str) -> Any:
        session = catalog.get_session(index)
        if action == "prefetch":
            with session.open_volumes() as volumes:
                frame = _validate_frame(volumes, _get_field("frame", int))
            session.prefetch_features(_get_field("id", int), frame)
        elif action == "edit":
            session.commit_edit(_get_field("entries", list), _get_field("seen", int))
        elif action == "checkout":
            session.checkout_revision(_get_field("revision", int), _get_field("seen", int))
        else:
            session.update_exports(_get_field("seen", int))
        return {}

    return app, base_path


def _get_field(key: str, expected_type: type) -> Any:
    if not isinstance(body := request.get_json(), dict) or type(body.get(key)) is not expected_type:
        abort(400, f"The request body needs the key {key}, of type {expected_type.__name__}.")
    return body[key]


def _validate_frame(volumes: Volumes, frame: int) -> int:
    if not volumes.start <= frame < volumes.stop:
        abort(404, f"Frame {frame} is outside the range {volumes.start} to {volumes.stop - 1}.")
    return frame


def _get_gop_frames(volumes: Volumes, gop_index: int) -> range:
    start = _validate_frame(volumes, volumes.start + gop_index * GOP_SIZE)
    return range(start, min(start + GOP_SIZE, volumes.stop))
