"""Loads a model and its history, and serves them with uvicorn."""

import os
import socket
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from importlib.util import find_spec

from ..data.read_options import ReadOptions
from ..data.review_table import ReviewTable
from ..data.tables import create_table
from ..evaluation.inference import InferenceOptions, Predictor
from ..report.options import ReportOptions
from ..reviews import UserInputError
from ..runtime.logging import log_message
from .store import ReviewStore

INSTALL_ADVICE = "In the project's directory, run: pip install '.[serve]'"
_SERVE_EXTRA_MODULES = ("fastapi", "prometheus_client", "uvicorn")
# oneDNN and ideep, torch's wrapper of it, each cache 1,024 kernels by input shape, and a server sees many shapes.
_KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_KERNEL_CACHE_CAPACITY = 32


@dataclass
class ServerOptions:
    """Where a server listens, and what it accepts. `password` defaults to the environment variable HHRRS_PASSWORD."""

    host: str = field(default="127.0.0.1", metadata={"help": "Any address but loopback needs a password."})
    port: int = field(default=8000, metadata={"help": "With 0, any free port."})
    password: str | None = field(
        default=None, repr=False, metadata={"help": "Prefer HHRRS_PASSWORD, which other users cannot see."}
    )
    max_queue_size: int = field(
        default=128, metadata={"help": "While this many reviews are pending, further requests get 503."}
    )
    include_page: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UserInputError(f"port must be between 0 and 65535, got {self.port}.")
        if self.max_queue_size < 1:
            raise UserInputError(f"max_queue_size must be >= 1, got {self.max_queue_size}.")


def list_missing_modules() -> list[str]:
    """The modules of the extra `serve` that are not installed."""
    return [name for name in _SERVE_EXTRA_MODULES if find_spec(name) is None]


def run_server(
    options: ServerOptions,
    inference_options: InferenceOptions,
    read_options: ReadOptions,
    report_options: ReportOptions | None = None,
) -> None:
    """Serves until SIGINT or SIGTERM, and then finishes the requests in progress."""
    if missing_modules := list_missing_modules():
        raise UserInputError(f"Serving needs {', '.join(missing_modules)}. {INSTALL_ADVICE}")
    from .api import create_app
    from .connections import create_server
    from .middleware import is_loopback

    password = options.password or os.environ.get("HHRRS_PASSWORD")
    if not password and not is_loopback(options.host):
        raise UserInputError(f"The server exposes customers' histories, so host {options.host} needs HHRRS_PASSWORD.")
    for name in _KERNEL_CACHE_VARIABLES:
        os.environ.setdefault(name, str(_KERNEL_CACHE_CAPACITY))

    with ExitStack() as stack:
        # The port and the store come first, so that a mistake in either is reported before the model loads.
        listener = stack.enter_context(_create_listener(options.host, options.port))
        store = stack.enter_context(closing(ReviewStore(read_options.store))) if read_options.store else None
        if store is not None:
            log_message(f"Store {store.path}: {store.description}.")
        predictor = Predictor(inference_options, read_options)
        app = create_app(
            predictor.create_pipeline(_load_history(predictor, store)),
            max_queue_size=options.max_queue_size,
            store=store,
            password=password,
            include_page=options.include_page,
            report_options=report_options,
        )
        host = f"[{options.host}]" if listener.family == socket.AF_INET6 else options.host
        log_message(f"Serving on http://{host}:{listener.getsockname()[1]}")
        create_server(app).run([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # asyncio sets this only on sockets that were created with an explicit protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _load_history(predictor: Predictor, store: ReviewStore | None) -> ReviewTable:
    export = create_table([])
    columns: dict[str, str] = {}
    if predictor.options.history:  # the store is applied below, where it stays in effect
        export, columns = predictor.read_history(store=None, alias_columns=store.alias_columns if store else ())
    if store is None:
        return ReviewTable(export)
    return store.load_table(export, predictor.model.config.rating_scale, columns)
