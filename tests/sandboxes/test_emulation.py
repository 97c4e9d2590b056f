"""What `doctor` says on an Arm host."""

import pytest

from pytest_kbench.records.errors import UsageError
from pytest_kbench.records.settings import Settings
from pytest_kbench.sandboxes.container.engine import check_emulation


def test_it_needs_the_option_and_an_emulator(tmp_path):
    amd64 = Settings(options={"container.platform": "linux/amd64"})
    with pytest.raises(UsageError, match=r"platform=linux/amd64\. Install an emulator"):
        check_emulation(Settings(), tmp_path)
    (tmp_path / "qemu-x86_64").write_text("disabled\n")
    with pytest.raises(UsageError, match=r"for amd64\. Install an emulator"):
        check_emulation(amd64, tmp_path)
    (tmp_path / "qemu-x86_64").write_text("enabled\ninterpreter /usr/bin/qemu-x86_64\n")
    assert check_emulation(amd64, tmp_path).startswith("emulated")


@pytest.mark.slow
def test_doctor_looks_only_on_arm(project):
    assert "amd64 images" not in project.kbench("doctor").out
    project.write("arm/sitecustomize.py", "import platform; platform.machine = lambda: 'aarch64'")
    done = project.kbench("doctor", env={"PYTHONPATH": str(project.path / "arm")})
    assert "amd64 images" in done.out and "container.platform=linux/amd64" in done.out
