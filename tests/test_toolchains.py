"""The kernels' build, on toolchains and headers that are older than ours."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[1]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's sets")

PROJECT = f"""
cmake_minimum_required(VERSION 3.21)
project(kernels LANGUAGES CXX)
include("{ROOT}/ops/csrc/isas.cmake")
add_executable(find_isa find_isa.cpp)
target_include_directories(find_isa PRIVATE "{ROOT}/ops/csrc")
target_link_libraries(find_isa PRIVATE ${{isa_libraries}})
"""
FIND_ISA = """
#include <cstdio>
#include <stdexcept>
#include "runtime/isa.h"

int main(int, char** arguments) try {
  std::puts(vbp::find_isa(arguments[1]).name);
} catch (const std::invalid_argument& error) {
  std::puts(error.what());
}
"""
# Like binutils 2.35 on AVX-VNNI, it rejects instructions that the compiler emits.
OLD_ASSEMBLER = """#!/bin/sh
for source; do :; done
if grep -qE '{pattern}' "$source"; then
  echo "$source:1: Error: unsupported instruction" >&2
  exit 1
fi
exec {assembler} "$@"
"""
AVX_VNNI, AVX2_OR_NEWER = r"\{vex\}.vpdpbusd", "%[yz]mm"


def cmake(*arguments):
    """Returns the status and the output, on one line."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        ["cmake", *arguments],
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return result.returncode, " ".join(result.stdout.split())


def configure(folder, rejected=None, **settings):
    """Configures a program of the kernels alone, with an assembler that fails on `rejected`."""
    (folder / "CMakeLists.txt").write_text(PROJECT)
    (folder / "find_isa.cpp").write_text(FIND_ISA)
    settings = {"VBP_EMULATE": "OFF", "VBP_STRICT": "OFF"} | settings
    if rejected:
        script = OLD_ASSEMBLER.format(pattern=rejected, assembler=shutil.which("as"))
        (folder / "as").write_text(script)
        (folder / "as").chmod(0o755)
        settings |= {"CMAKE_CXX_COMPILER": "g++", "CMAKE_CXX_FLAGS": f"-B{folder}"}
    options = (f"-D{name}={value}" for name, value in settings.items())
    return cmake("-G", "Ninja", "-S", folder, "-B", folder / "build", *options)


def left_out(output):
    return re.findall(r"cannot build the (\S+) kernels \(Error: unsupported instruction\)", output)


def test_an_assembler_without_avx_vnni_costs_only_that_set(tmp_path):
    status, output = configure(tmp_path, AVX_VNNI)
    assert status == 0, output
    assert left_out(output) == ["avx-vnni"]
    rules = (tmp_path / "build/build.ninja").read_text()
    built = set(re.findall(r"kernels_(\w+)\.dir", rules))
    assert built == {"portable", "avx2", "avx512_vnni", "avx512_bf16"}


def test_any_set_can_be_left_out_and_naming_it_then_says_why(tmp_path):
    _, output = configure(tmp_path, AVX2_OR_NEWER)
    assert left_out(output) == ["avx2", "avx-vnni", "avx512-vnni", "avx512-bf16"]
    status, output = cmake("--build", tmp_path / "build", "--parallel", "1")
    assert status == 0, output

    def find_isa(name):
        return subprocess.check_output([tmp_path / "build/find_isa", name], text=True).strip()

    assert find_isa("portable") == "portable"
    assert find_isa("neon") == "there are no such kernels for this CPU"
    for name in ("avx2", "avx-vnni", "avx512-vnni", "avx512-bf16"):
        assert "left those kernels out, because its compiler or assembler" in find_isa(name)


def test_a_strict_build_leaves_nothing_out(tmp_path):
    status, output = configure(tmp_path, AVX2_OR_NEWER, VBP_STRICT="ON")
    assert status != 0
    assert left_out(output) == ["avx2"]


def test_an_old_simde_is_refused_and_the_workflow_fetches_a_newer_one(tmp_path):
    (tmp_path / "simde").mkdir()
    (tmp_path / "simde/simde-common.h").write_text(
        "#define SIMDE_VERSION_MAJOR 0\n"
        "#define SIMDE_VERSION_MINOR 7\n"
        "#define SIMDE_VERSION_MICRO 2\n"
    )
    status, output = configure(tmp_path, VBP_EMULATE="ON", CMAKE_INCLUDE_PATH=tmp_path)
    assert status != 0
    assert f"needs SIMDe 0.7.4 or newer, and {tmp_path} has 0.7.2" in output

    workflow = yaml.safe_load((ROOT / ".github/workflows/matrix.yml").read_text())
    assert tuple(map(int, workflow["env"]["SIMDE_VERSION"].split("."))) >= (0, 7, 4)
