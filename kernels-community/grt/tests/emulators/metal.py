"""Compile the Metal backend's shader source as C++14, for the fibers of metal_device.cpp."""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

_METAL_STDLIB = Path(__file__).with_name("metal_stdlib")
# Metal 3 is C++14. `_generate_wrapper` interprets the attributes of the entry point's arguments.
FLAGS = [
    *("-std=c++14", "-Wall", "-Werror", "-Wdouble-promotion", "-Wno-attributes", "-Wno-unknown-pragmas"),
    f"-I{_METAL_STDLIB.parent}",
]
# An index past the shared array, or a misaligned vector, aborts the process.
SANITIZER_FLAGS = ["-O2", "-fsanitize=object-size,alignment", "-fsanitize-undefined-trap-on-error"]
_BUILTINS = [
    "thread_index_in_threadgroup",
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "thread_index_in_simdgroup",
    "threads_per_simdgroup",
    "simdgroup_index_in_threadgroup",
]

shader_sources = []  # every shader that the backend requested


def _generate_wrapper(source):
    arguments = []
    for type_name, attribute, slot in re.findall(r"(long&|void\*|uint) \w+ \[\[(\w+)(?:\((\d+)\))?\]\]", source):
        buffer = f"*(long*)buffers[{slot}]" if type_name == "long&" else f"buffers[{slot}]"
        arguments.append(buffer if attribute == "buffer" else f"builtins[{_BUILTINS.index(attribute)}]")
    return f"""
extern "C" void shader(void (*barrier)(), float (*simd_sum)(float), void** buffers, const uint* builtins) {{
  fiber_callbacks = {{barrier, simd_sum}};
  entry({", ".join(arguments)});
}}"""


def compile_shader(source, cache_directory):
    """Return the shader's shared library. Concurrent processes may use one `cache_directory`."""
    # A block's fibers use one static array. It is filled with NaN, to expose a read before a write.
    poison = "if (thread_count++ % grt::gpu::kBlockSize == 0) __builtin_memset(shared, 0xff, sizeof shared);"
    text, match_count = re.subn(r"threadgroup (.* shared\[.*\];)", rf"static \1 {poison}", source)
    assert match_count == 1
    text = f"static unsigned long thread_count;\n{text}{_generate_wrapper(source)}"
    command = ["c++", *FLAGS, *SANITIZER_FLAGS, "-shared", "-fPIC", "-xc++", "-"]
    key = hashlib.sha256(f"{text}{command}{_METAL_STDLIB.read_text()}".encode()).hexdigest()
    library = cache_directory / f"{key}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
            temporary_path = Path(temporary_directory, library.name)
            subprocess.run([*command, "-o", temporary_path], input=text, text=True, check=True)
            temporary_path.replace(library)
    return ctypes.CDLL(library)


def register_shader_compiler(library, cache_directory):
    """Set the shader compiler of the build at `library`. The caller must keep the returned callback alive."""

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p))
    def callback(source, shader_address):
        # After an exception, ctypes prints it, the address stays null, and the op raises a RuntimeError.
        shader_sources.append(source.decode())
        shader = compile_shader(shader_sources[-1], cache_directory).shader
        shader_address[0] = ctypes.cast(shader, ctypes.c_void_p).value

    address = ctypes.cast(callback, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(ctypes.CDLL(library), "compile_shader").value = address
    return callback
