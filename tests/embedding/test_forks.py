"""A forked child can compile, and can use CUDA. Each case has a process of its own, with nothing imported."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

PRELUDE = """
import ctypes, os, signal, sys, threading, time, traceback
import numpy as np
import tilec

SOURCE = "kernel f[C = 0](x: f32[N], out y: f32[N]):\\n grid n in tiles(N):\\n  y[n] = x[n] + C"
x = np.ones(4, np.float32)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(100)
        try:
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0

def run(backend="sim"):
    assert (tilec.loads(SOURCE).f.using(backend=backend)(x, C=7) == 8).all()
"""

# A driver for one L40 which, like the real one, cannot be used by a child of the process that started it.
DRIVER = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static int starter;
int cuInit(unsigned flags) {
    if (!*getenv("CUDA_VISIBLE_DEVICES")) return 100;
    if (!starter) starter = getpid();
    return starter == getpid() ? 0 : 3;
}
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, starter == getpid() ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int length, int device) { return strcpy(name, "L40"), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return *value = attribute == 75 ? 8 : attribute == 76 ? 9 : 101376, 0;
}
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long long flags, int *status) {
    return *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name), 0;
}
"""


@pytest.fixture
def passes(child_environment):
    def passes(script, **more):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
        environment = child_environment | {"TILEC_CACHE_BYTES": "0"} | more
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr

    return passes


@pytest.mark.parametrize("importing", ["lark", "tilec.compiler"])
def test_while_another_thread_imports_the_compiler(passes, importing):
    passes(f"""
        tilec.system.forks._PATIENCE_SECONDS = 200  # however busy the machine is
        thread = threading.Thread(target=lambda: tilec.loads(SOURCE).f.compile(target="sm_80"))
        thread.start()
        while {importing!r} not in sys.modules and thread.is_alive():
            time.sleep(0.001)
        in_child(run)
        thread.join()
        run()
    """)


def test_while_another_thread_is_stuck_in_a_pass(passes):
    passes("""
        tilec.system.forks._PATIENCE_SECONDS = 0.1
        entered, released = threading.Event(), threading.Event()
        pipeline = tilec.Pipeline.default().observed_by(lambda *_: entered.set() or released.wait())
        threading.Thread(target=lambda: tilec.loads(SOURCE).f.compile(pipeline=pipeline), daemon=True).start()
        entered.wait()
        in_child(lambda: run() or in_child(run))
    """)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_asking_about_the_gpu_does_not_start_the_driver(passes, tmp_path):
    compiler = [
        "cc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-xc",
        "-",
        "-ldl",
        "-o",
        "libcuda.so.1",
    ]
    subprocess.run(compiler, input=DRIVER, text=True, check=True, cwd=tmp_path)
    script = """
        f, start = tilec.loads(SOURCE).f, ctypes.CDLL("libcuda.so.1").cuInit
        assert f.compile().target == "sm_89", tilec.runtime.driver.why_no_gpu()
        assert "sm_89" in str(f.explain())
        run()
        in_child(lambda: start(0) == 0 or sys.exit("the driver was started"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert f.compile().target == "sm_90a"
    """
    libraries = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("LD_LIBRARY_PATH")]))
    passes(script, LD_LIBRARY_PATH=libraries, CUDA_VISIBLE_DEVICES="0")


@pytest.mark.gpu
def test_a_child_uses_the_gpu_after_a_compile_for_it(passes):
    passes("""
        f = tilec.loads(SOURCE).f
        target = f.compile().target
        f.explain(), run()
        in_child(lambda: run("gpu"))
        assert tilec.runtime.driver.opened_device().target == target
    """)
