"""A worker that ends cleanly leaves its files as a script would."""

import gzip
import zipfile

import pytest


def test_open_files_are_flushed_and_exit_handlers_run(local):
    local.write({"store.py": "FILES = []"})
    local.run_quietly("""
        import atexit, ctypes, gzip, store, tempfile, zipfile

        def leave_open():
            global ARCHIVE, SCRATCH
            (ARCHIVE := zipfile.ZipFile("all.zip", "w")).writestr("name", "zip")
            SCRATCH = tempfile.TemporaryDirectory(dir=".")
            store.FILES.append(gzip.open("packed.gz", "wt"))
            store.FILES[0].write("gzip")
            atexit.register(lambda file=open("late.txt", "w"): file.write("atexit"))
            libc = ctypes.CDLL(None)
            libc.fopen.restype = ctypes.c_void_p
            libc.fputs(b"C", ctypes.c_void_p(libc.fopen(b"c.txt", b"w")))

        start(1)
        everywhere(leave_open)
        out = per_worker(open, "part.txt", "w")
        run(lambda n: print(n, end="", file=out.get()), range(5))
    """)
    folder = local.folder
    assert [(folder / name).read_text() for name in ("part.txt", "late.txt", "c.txt")] == ["01234", "atexit", "C"]
    assert gzip.decompress((folder / "packed.gz").read_bytes()) == b"gzip"
    assert zipfile.ZipFile(folder / "all.zip").read("name") == b"zip" and not list(folder.glob("tmp*"))


@pytest.mark.long
def test_an_exit_handler_that_hangs_is_cut_short_and_named(local):
    source = """
        import atexit, threading
        start(1)
        out = per_worker(open, "part.txt", "w")
        fetch(lambda: out.get().write("kept") and bool(atexit.register(threading.Event().wait)))
    """
    assert "exit handlers did not finish in 60 s" in local.run(source)
    assert (local.folder / "part.txt").read_text() == "kept"


def test_closing_the_output_does_not_break_the_next_item(both):
    both.run("""
        def close(how):
            print("before", how)
            if how == "stream":
                sys.stdout.close()
            elif how == "replaced":
                with open(os.devnull, "w") as sys.stdout:
                    pass

        start(1)
        ways = ["stream", "replaced", "none"]
        if "registry" in globals():
            job = registry.map(LocalManager(1), close, ways, chunk_size=4)
            printed = job.result() and job.logs()
        else:
            printed = [fetch(close, way) for way in ways] and worker_logs(2)
        assert printed.split()[1::2] == ways, printed
    """)


def test_a_forked_child_can_be_terminated_from_its_first_moment(both):
    both.run_quietly(
        """
        import signal, warnings

        warnings.filterwarnings("ignore", ".*multi-threaded")  # from Python 3.12 on, of a runner's helper threads

        def fork_and_terminate():
            if not (child := os.fork()):
                signal.alarm(5)
                signal.pause()
            os.kill(child, signal.SIGTERM)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        start(1)
        assert fetch(lambda: all(fork_and_terminate() == -signal.SIGTERM for _ in range(50)))
        """
    )
