import re
from importlib import import_module
from pathlib import Path

import pytest

from bmdp_fast import _kernels
from bmdp_fast.cli import main


def test_every_kernel_is_left_in_the_folder_that_is_named(capsys):
    pytest.importorskip("distributed")
    assert main(["compile"]) == 0
    folder = Path(re.fullmatch(r"The compiled kernels are in (.*)\.\n", capsys.readouterr().out)[1])
    stored = {path.name.partition("-")[0] for path in folder.glob("*.nbc")}
    for path in Path(_kernels.__file__).parent.glob("[!_]*.py"):
        module = import_module(f"bmdp_fast._kernels.{path.stem}")
        for name in re.findall(r"^@\w*kernel\ndef ([^_]\w*)", path.read_text(), re.MULTILINE):
            assert getattr(module, name).signatures, f"The rehearsal does not reach {name}."
            assert f"{path.stem}.{name}" in stored
