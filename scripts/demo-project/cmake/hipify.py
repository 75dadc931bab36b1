"""Copies a folder of CUDA sources, and has torch translate some of the copies to HIP."""

import shutil
from argparse import ArgumentParser
from pathlib import Path

from torch.utils.hipify import hipify_python

options = ArgumentParser(description=__doc__)
options.add_argument("-p", dest="originals", required=True)
options.add_argument("-o", dest="copies", required=True)
options.add_argument("files", nargs="+", type=lambda name: str(Path(name).absolute()))
given = options.parse_args()

shutil.copytree(given.originals, given.copies, dirs_exist_ok=True)
hipify_python.hipify(
    given.originals,
    output_directory=given.copies,
    includes=[f"{given.originals}/*"],
    extra_files=given.files,
    hipify_extra_files_only=True,
    is_pytorch_extension=True,
    show_detailed=True,
)
