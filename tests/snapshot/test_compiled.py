"""A worker loads the driver's build of a project's compiled module, or says why it cannot."""

import shutil
import subprocess
import sysconfig

import pytest

from tests.support import require

FILE = f"fast{sysconfig.get_config_var('EXT_SUFFIX')}"
SOURCE = """
#include <Python.h>
long elsewhere(void);
static PyObject *answer(PyObject *self, PyObject *args) { return PyLong_FromLong(ANSWER); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS, 0}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", 0, -1, methods};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""


def build(file, *flags, source=SOURCE):
    require(shutil.which("gcc"), "needs gcc")
    argv = ["gcc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-xc", "-", "-xnone", *flags, "-o", file]
    subprocess.run(argv, input=source, text=True, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("on_the_host", [None, 1, 2])
def test_the_hosts_own_build_is_used_only_if_identical(project, on_the_host):
    build(project.folder / FILE, "-DANSWER=2")
    if on_the_host == 1:
        build(project.far_packages / FILE, "-DANSWER=1")
    elif on_the_host == 2:
        shutil.copy(project.folder / FILE, project.far_packages)
    project.run(f"""
        import fast
        group = add_workers(far())
        assert fetch(fast.answer, group) == 2
        assert fetch(lambda: fast.__file__, group).startswith({str(project.far_packages)!r}) == {on_the_host == 2}
    """)


@pytest.mark.slow
def test_a_build_that_cannot_run_there_is_refused(project):
    build(project.folder / "libnear.so", source="long elsewhere(void) { return 2; }")
    build(project.folder / FILE, "-DANSWER=elsewhere()", f"-L{project.folder}", "-lnear", "-Wl,-rpath,$ORIGIN")
    build(project.far_packages / FILE, "-DANSWER=1")
    project.run("""
        import fast
        error = str(error_of(fetch, fast.answer, add_workers(far())))
        assert "compiled module fast cannot be loaded" in error and "libnear.so" in error, error
    """)


def test_a_build_for_another_platform_is_refused(project):
    build(project.folder / "fast.cpython-311-darwin.so", "-DANSWER=2")
    build(project.far_packages / FILE, "-DANSWER=1")
    project.run("""
        import importlib.machinery as machinery
        finder = machinery.FileFinder(os.getcwd(), (machinery.ExtensionFileLoader, [".cpython-311-darwin.so"]))
        sys.path_importer_cache[sys.path[0]] = finder
        import fast
        assert "is for another platform" in str(error_of(fetch, fast.answer, add_workers(far())))
    """)


@pytest.mark.slow
def test_a_module_that_was_rebuilt_after_its_import_is_refused(project):
    build(project.folder / FILE, "-DANSWER=1")
    build(project.folder / "next", "-DANSWER=2")
    project.run("""
        import fast
        os.replace("next", fast.__file__)
        assert "rebuilt since the script imported it" in str(error_of(fetch, fast.answer, add_workers(1)))
    """)


@pytest.mark.slow
def test_a_named_cluster_passes_it_on(project):
    build(project.folder / FILE, "-DANSWER=2")
    build(project.far_packages / FILE, "-DANSWER=1")
    source = """
        import fast, subprocess
        workers.attach("compiled")
        try:
            assert fetch(fast.answer, add_workers(far(), name="far")) == 2
        finally:
            subprocess.run([sys.executable, "-m", "workers", "stop", "compiled"])
    """
    project.run(source, HOME=str(project.far_home), XDG_STATE_HOME=str(project.far_home))
