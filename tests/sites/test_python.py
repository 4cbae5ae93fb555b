"""conda-forge's newest Python has all that paradev asks of it, on paths that no check takes too."""

import subprocess
from pathlib import Path

from sites.site import installed


def test_every_name_of_the_standard_library_exists(tmp_path):
    (tmp_path / "planted.py").write_text("import os as system\nsystem.getpid, system.absent\n")
    python = installed("python")
    packages = list(python.glob("lib/python3.??/site-packages/paradev*"))
    script = Path(__file__).with_name("missing_names.py")
    command = [python / "bin" / "python", "-I", script, tmp_path, *packages]
    found = subprocess.check_output(command, text=True)
    assert any(path.name == "paradev" for path in packages)
    assert found.splitlines() == ["planted.py: os.absent"]
