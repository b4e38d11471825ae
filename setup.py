"""Builds the CPU plugin's kernels. Everything else is in pyproject.toml.

The result is a plain shared library that links neither Python nor torch. Where it cannot be
built, the install goes on and leaves a note that start-up shows.
"""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

SOURCES = Path("plugins/cpu/northbridge_cpu/csrc")
FAILURE_NOTE = "_build_failure.txt"
FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-pthread",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    # GCC's own AVX-512 headers set these off.
    "-Wno-uninitialized",
    "-Wno-maybe-uninitialized",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_SETS = {
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
    "avx512_bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
}


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        library = Path(self.get_ext_fullpath(extension.name))
        newest = max(path.stat().st_mtime for path in [*SOURCES.iterdir(), Path(__file__)])
        if library.exists() and library.stat().st_mtime > newest and not self.force:
            return
        library.parent.mkdir(parents=True, exist_ok=True)
        library.unlink(missing_ok=True)
        library.with_name(FAILURE_NOTE).unlink(missing_ok=True)
        try:
            self._build(library)
        except (BaseError, CCompilerError, OSError) as error:
            library.with_name(FAILURE_NOTE).write_text(str(error))
            self.warn(f"The CPU kernels were not built, so the reference will run: {error}")

    def copy_extensions_to_source(self) -> None:
        """Replaces files whole, since a running server may have the old library mapped."""
        built = Path(self.build_lib, self.get_ext_filename(self.extensions[0].name))
        for source in (built, built.with_name(FAILURE_NOTE)):
            target = SOURCES.with_name(source.name)
            if source.exists():
                partial = target.with_suffix(f".{os.getpid()}.so")
                partial.write_bytes(source.read_bytes())
                partial.replace(target)
            else:
                target.unlink(missing_ok=True)

    def _build(self, library: Path) -> None:
        wanted = X86_SETS if platform.machine().lower() in ("x86_64", "amd64") else {}
        sets = {"portable": []} | {n: flags for n, flags in wanted.items() if self._knows(n, flags)}
        jobs = [
            (name, "kernels.cpp", [*flags, f"-DKERNELS=kernels_{name}"])
            for name, flags in sets.items()
        ]
        # These come first, so that the linker keeps their copy of any shared inline function.
        common = [
            ("common", source, [f"-DWITH_{name}" for name in sets])
            for source in ("library.cpp", "pool.cpp", "exchange.cpp")
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda job: self._compile(*job), common + jobs))
        self.compiler.link_shared_object(
            objects, str(library), extra_postargs=["-pthread"], target_lang="c++"
        )

    def _knows(self, name: str, flags: list[str]) -> bool:
        try:
            self._compile(name, "flags.cpp", flags)
        except CCompilerError:
            self.warn(f"This compiler cannot build the {name} kernels.")
            return False
        return True

    def _compile(self, folder: str, source: str, flags: list[str]) -> str:
        output = os.path.join(self.build_temp, folder)
        sources = [str(SOURCES / source)]
        return self.compiler.compile(sources, output, extra_postargs=FLAGS + flags)[0]


setup(
    ext_modules=[
        Extension(
            "northbridge_cpu._kernels",
            sorted(str(path) for path in SOURCES.glob("*.cpp")),
            optional=True,
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
