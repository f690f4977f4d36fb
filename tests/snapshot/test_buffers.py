"""Memory maps, and iterators that refill one buffer."""

import sys

import pytest

from tests.support import require


@pytest.mark.slow
def test_a_memory_map_travels_as_its_file(local):
    local.run_quietly("""
        import joblib, numpy as np
        start()
        out = np.memmap("out.dat", "i8", "w+", offset=24, shape=(600, 600))

        def fill(part, value):
            part[...] = value
            return type(part), getattr(part, "filename", None)

        parts = [out[0, :2], out[5:2:-1, 7], np.asarray(out).T[599]]
        assert run(fill, parts, [1, 2, 3])[0] == (np.memmap, out.filename)
        assert (out[0, :3].tolist(), out[2:7, 7].tolist(), out[:, 599].sum()) == ([1, 1, 0], [0, 2, 2, 2, 0], 1800)
        with joblib.parallel_config(backend="workers"):
            joblib.Parallel()(joblib.delayed(lambda out, n: out[n].fill(n))(np.asarray(out), n) for n in range(9))
        assert out[:9, 0].tolist() == list(range(9))
        assert type(error_of(fetch, fill, np.memmap("out.dat", mode="r"), 1)) is ValueError

        private = np.memmap("out.dat", mode="c")
        private[0] = 9
        assert fetch(lambda given: given[0], private) == 9
        np.save("new.npy", np.arange(3)), np.save("old.npy", np.zeros(3))
        old = np.load("old.npy", mmap_mode="r")
        os.replace("new.npy", "old.npy")
        assert fetch(np.sum, old) == 0
    """)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["fetch(f, group, *args)", "registry.submit(far(), f, *args).result()"])
def test_a_map_of_a_file_that_is_out_of_sight_is_a_read_only_copy(project, call):
    done = project.run(f"""
        import numpy as np
        plain = far
        far = lambda: plain(env={{"PYTHONPATH": os.path.dirname(np.__path__[0])}})
        group, registry = add_workers(far()), workers.Registry("../runs")
        data = np.memmap("data.dat", "f8", "w+", shape=(50, 100))
        data[:] = np.arange(100)

        def call(f, *args):
            return {call}

        assert call(lambda part: part.tolist(), data[3, 9:4:-2]) == [9, 7, 5]
        error = error_of(call, lambda part: part.fill(0), data)
        assert "read-only" in str(error) and f"{{data.filename}} is read-only" in error.__notes__[0]
    """)
    assert "hpc-workers" not in done.stderr


def test_a_write_from_another_host_is_refused(project):
    require(sys.platform == "linux", "another kernel is imitated on Linux")
    other = project.far_folder / "python"
    pretend = 'mount --bind /proc/sys/kernel/random/uuid /proc/sys/kernel/random/boot_id && exec "$0" "$@"'
    other.write_text(f"#!/bin/sh\nexec unshare --map-root-user --mount sh -c '{pretend}' {sys.executable} \"$@\"\n")
    other.chmod(0o755)
    project.run(f"""
        import numpy as np
        group = add_workers(LocalManager(1, python={str(other)!r}))
        data = np.memmap("data.dat", "f8", "w+", shape=4)
        data[0] = 1
        os.utime("data.dat", (0, 0))
        assert fetch(np.sum, group, data) == 1
        assert "data.dat is read-only" in error_of(fetch, lambda data: data.fill(2), group, data).__notes__[0]
    """)


def test_an_iterator_that_refills_one_buffer_maps_as_map_does(both):
    both.run_quietly("""
        import dataclasses, numpy as np
        start()

        @dataclasses.dataclass
        class Frame:
            data: object

        def frames(wrap):
            buffer = np.empty(4)
            for n in range(100):
                buffer[:] = n
                yield wrap(buffer)

        def rows():
            row = {"n": []}
            for n in range(100):
                row["n"][:] = [n]
                yield row

        for wrap in (lambda buffer: buffer, lambda buffer: (1, buffer[:2]), Frame):
            assert run(repr, frames(wrap)) == list(map(repr, frames(wrap)))
        assert run(lambda row, n: row["n"][0] - n, rows(), range(100)) == [0] * 100
    """)
