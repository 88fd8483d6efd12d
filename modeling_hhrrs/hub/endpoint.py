"""The files of an Inference Endpoint.

An Endpoint installs requirements.txt over its image, whose transformers can be too old. The image's torch must stay,
since its torchvision, which transformers imports, works with no other release.
"""

from pathlib import Path

from ..checkpoint_files import ENDPOINT_FILE_NAMES
from ..checkpoint_stamps import add_endpoint_stamp


def build_endpoint_files() -> dict[str, str]:
    """Returns the stamped text of each Endpoint file, by file name."""
    directory = Path(__file__).parent
    return {name: add_endpoint_stamp((directory / name).read_text(encoding="utf-8")) for name in ENDPOINT_FILE_NAMES}
